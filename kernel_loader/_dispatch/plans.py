"""Plans: a checked and routed call, kept for later calls with the same layout and settings.

A plan is a generated function of the arguments as they were given. It tests that nothing differs
which the checks or the routing could have read, and then calls the backend, or returns MISS.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernel_loader._dispatch import recording
from kernel_loader._dispatch.guard import Guard
from kernel_loader._dispatch.routing import Route
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.extensions.core.contract import Checked, Contract
from kernel_loader.extensions.core.generated import Constants, arguments_for, define
from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.core.torch_private import (
    NO_FORWARD_AD,
    dispatch_modes,
    empty_strided_cpu,
    profiling,
)
from kernel_loader.extensions.runtime.launcher import BareCall

Function = Callable[..., Any]

MOST_PLANS = 1024
_MOST_FOR_ONE_KEY = 16
_MOST_ITEMS = 8  # of a tuple or list
_CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype)


class Plans(dict[tuple[Any, ...], tuple[Function, ...]]):
    """By a key that is quick to make, and that tells most layouts apart."""

    def __init__(self) -> None:
        self._added = 0
        _TABLES[id(self)] = self

    def add(self, key: tuple[Any, ...], plan: Function | None) -> None:
        if plan is None:
            return
        if self._added >= MOST_PLANS:
            self.clear()
            self._added = 0
        self._added += 1
        self[key] = (plan, *self.get(key, ())[: _MOST_FOR_ONE_KEY - 1])
        if recording.active:  # another thread has just begun to record
            self.clear()


_TABLES: weakref.WeakValueDictionary[int, Plans] = weakref.WeakValueDictionary()


def _forget_plans() -> None:
    """Planned calls are not counted, which is why recording costs nothing while it is off."""
    for reference in _TABLES.valuerefs():
        if (table := reference()) is not None:
            table.clear()


recording.on_start.append(_forget_plans)


def make_plan(
    contract: Contract, given: Mapping[str, Any], checked: Checked, route: Route, declines: bool
) -> Function | None:
    """None if the call depends on more than layouts, as on a number that is given as a tensor.

    A plan that `declines` returns None in place of making the call.
    """
    values = [*given.values()]
    if not (values and isinstance(values[0], Tensor) and is_unobserved(values)):
        return None
    if checked.call.watcher or any(map(torch.is_tensor, (checked.facts.values or {}).values())):
        return None
    plan = _Writer(checked)
    for place, (name, value) in enumerate(given.items()):
        if value is not None:
            name = next((own for own, alias in contract.aliases.items() if alias == name), name)
        if not plan.require_argument(name, f"a{place}", value):
            return None
    if not plan.require_layouts():
        return None
    plan.require_modes(watches=not route.plain_torch, profiles=route.launcher is not None)
    steps = ["return None"] if declines else plan.call(contract, route)
    test = f"    if not ({' and '.join(plan.conditions)}): return MISS"
    body = ["try:", test, "except AttributeError: return MISS", *steps]  # for what is no tensor
    parameters = ", ".join(f"a{place}" for place in range(len(given)))
    return define(contract.op, parameters, body, **plan.constants)


class _Writer:
    def __init__(self, checked: Checked) -> None:
        self.conditions: list[str] = []
        self.constants = Constants()
        self._constant = self.constants.name
        self._checked = checked
        self._spelled: dict[str, str] = {}  # each argument that holds tensors, by its name
        self._tensors: dict[str, Tensor] = {}  # by their spelling
        self._held: dict[str, Tensor] = {}  # those that a holder's key stands for

    def require_argument(self, name: str, spelled: str, value: Any) -> bool:
        """False if no plan could compare it."""
        if _is_constant(value):
            self._require_equal(spelled, value)
            return True
        self._spelled[name], used = spelled, self._checked.values[name]
        if type(value) not in (list, tuple):
            is_kept = isinstance(used, Tensor) or not isinstance(value, Tensor)
            return is_kept and self._require_alike(spelled, value)
        if type(used) is not list or [*map(id, used)] != [*map(id, value)]:
            return False
        self._spelled[name] = f"[*{spelled}]"
        self.conditions.append(f"type({spelled}) is {self._constant(type(value))}")
        self.conditions.append(f"len({spelled}) == {len(value)}")
        items = (self._require_alike(f"{spelled}[{i}]", item) for i, item in enumerate(value))
        return len(value) <= _MOST_ITEMS and all(items)

    def require_layouts(self) -> bool:
        growth = self._checked.facts.growth
        dims = growth.dims if growth else {}
        growing = {self._spelled[name]: dim for name, dim in dims.items() if name in self._spelled}
        firsts: dict[int, str] = {}  # the guard takes each tensor once
        for spelled, tensor in self._tensors.items():
            if (first := firsts.setdefault(id(tensor), spelled)) != spelled:
                self.conditions.append(f"{spelled} is {first}")
                if growing.get(spelled) != growing.get(first):
                    growing = {}
        distinct = [*firsts.values()]
        free = {place: growing[each] for place, each in enumerate(distinct) if each in growing}
        check = Guard([self._tensors[spelled] for spelled in distinct], free).check
        self.conditions += [f"not {spelled}.is_nested" for spelled in distinct]
        self.conditions.append(f"{self._constant(check)}({', '.join(distinct)})")
        if growth and growing:
            lengths = " == ".join(f"{each}.shape[{int(dim)}]" for each, dim in growing.items())
            least, most = self._constant(growth.least), self._constant(growth.most)
            self.conditions.append(f"{least} <= {lengths} <= {most}")
        return check is not None

    def require_modes(self, watches: bool, profiles: bool) -> None:
        """What the dispatch keys do not show."""
        call, facts = self._checked.call, self._checked.facts
        if any(tensor.requires_grad for tensor in self._tensors.values()):
            self._require_same(torch.is_grad_enabled)
        if call.autocast or call.device not in ("cpu", "cuda"):
            self._require_same(autocast_dtype, call.device)
        if facts.state:
            self._require_same(facts.state)
        if watches:
            self.conditions.append(NO_FORWARD_AD.format(self._constant(forward_ad)))
            # The guard overlooks the modes of make_fx and of fake tensors.
            self.conditions.append(f"not {self._constant(dispatch_modes)}()")
        if profiles:
            self.conditions.append(f"not {self._constant(profiling)}()")

    def call(self, contract: Contract, route: Route) -> list[str]:
        """The lines that call the backend, by the shortest way that it has."""
        call, facts, launcher = self._checked.call, self._checked.facts, route.launcher
        if launcher is None:
            options = (f"{name}={self._source(name)}" for name in call.options)
            arguments = ", ".join([*map(self._source, contract.positional), *options])
            return [f"return {self._constant(self._shortest(contract, route))}({arguments})"]
        backward = "backward" in call.features
        if call.device == "cpu" and empty_strided_cpu and not (facts.growth or backward):
            bare = launcher.bare_call(self._checked.values)
            if bare and (lines := self._bare_call(bare)):
                return lines
        function, constants, names, index = launcher.planned(backward)
        fixed = {name: self._constant(value) for name, value in constants.items()}
        arguments = arguments_for(function, fixed | {name: self._source(name) for name in names})
        return [f"return {self._constant(function)}({arguments}){index}"]

    def _shortest(self, contract: Contract, route: Route) -> Function:
        """One of our adapters may have a function for just the calls that pass this plan."""
        shorten, values = getattr(route.function, "_for_plan", None), self._checked.values
        if shorten is None:
            return route.function
        options = {name: values[name] for name in self._checked.call.options}
        return shorten(*map(values.get, contract.positional), **options) or route.function

    def _bare_call(self, bare: BareCall) -> list[str] | None:
        sources = {id(tensor): spelled for spelled, tensor in self._held.items()}
        if len(sources) < len(self._held):  # no guard would notice if they came apart
            return None
        sources |= {id(tensor): spelled for spelled, tensor in self._tensors.items()}
        values = self._checked.values
        tensors = [name for name in self._spelled if isinstance(values[name], Tensor)]
        sources |= {id(values[name]): self._source(name) for name in tensors}
        fields = {
            name: sources[id(value)] if isinstance(value, Tensor) else self._constant(value)
            for name, value in bare.inputs.items()
        }
        lines = [f"_{name} = {self._empty_like(model)}" for name, model in bare.outputs.items()]
        fields |= {name: f"_{name}" for name in bare.outputs}
        lines.append(f"{self._constant(bare.kernel)}({arguments_for(bare.kernel, fields)})")
        if isinstance(bare.returned, str):
            return [*lines, f"return _{bare.returned}"]
        return [*lines, f"return ({''.join(f'_{name},' for name in bare.returned)})"]

    def _source(self, name: str) -> str:
        checked = self._checked
        if name not in self._spelled:
            return self._constant(checked.values[name])
        text = self._spelled[name]
        if name in checked.casts:
            text = f"{text}.to({self._constant(checked.casts[name])})"
        if view := (checked.facts.views or {}).get(name):
            text = f"{self._constant(view)}({text})"
        return text

    def _empty_like(self, model: Tensor | None) -> str:
        if model is None:
            return "None"
        layout = map(self._constant, (tuple(model.shape), model.stride(), model.dtype))
        return f"{self._constant(empty_strided_cpu)}({', '.join(layout)})"

    def _require_alike(self, spelled: str, value: Any) -> bool:
        """A holder's `_plan_key` has all that the op's check reads of it, and of its `_packed`."""
        if value is None:
            self._require_equal(spelled, None)
        elif hasattr(value, "_plan_key"):
            self.conditions.append(f"type({spelled}) is {self._constant(type(value))}")
            self.conditions.append(f"{spelled}._plan_key == {self._constant(value._plan_key)}")
            if hasattr(value, "_packed"):
                self._held[f"{spelled}._packed"] = value._packed
        elif isinstance(value, Tensor):
            self._tensors[spelled] = value
        else:
            return False
        return True

    def _require_equal(self, spelled: str, value: Any) -> None:
        if value is None or isinstance(value, (bool, torch.dtype)):
            self.conditions.append(f"{spelled} is {self._constant(value)}")
            return
        self.conditions.append(f"type({spelled}) is {self._constant(type(value))}")
        if isinstance(value, tuple):
            self.conditions.append(f"len({spelled}) == {len(value)}")
            for place, item in enumerate(value):
                self._require_equal(f"{spelled}[{place}]", item)
        elif isinstance(value, float) and value == 0:  # the two zeros are equal
            self.conditions.append(f"repr({spelled}) == {self._constant(repr(value))}")
        else:
            self.conditions.append(f"{spelled} == {self._constant(value)}")

    def _require_same(self, read: Function, *args: Any) -> None:
        reading = f"{self._constant(read)}({', '.join(map(self._constant, args))})"
        self.conditions.append(f"{reading} == {self._constant(read(*args))}")


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= _MOST_ITEMS and all(map(_is_constant, value))
    return type(value) in _CONSTANT_TYPES and value == value
