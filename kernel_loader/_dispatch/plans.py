"""Plans: a checked and routed call, kept for later calls with the same layout and settings.

A plan is a generated function of the arguments as they were given. It tests that nothing differs
which the checks or the routing could have read, and then calls the backend, or returns MISS.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.extensions.core.contract import Checked, Contract
from kernel_loader.extensions.core.generated import arguments_for, define
from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.core.torch_private import (
    NO_FORWARD_AD,
    TensorGuards,
    dispatch_modes,
    empty_strided_cpu,
    profiling,
)
from kernel_loader.extensions.runtime.launcher import Launcher

Function = Callable[..., Any]

MISS = object()
MOST_PLANS = 1024
_MOST_FOR_ONE_KEY = 16
_CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype)


class Plans(dict[tuple[Any, ...], tuple[Function, ...]]):
    """By the first tensor's element count, the number of positional arguments, and the keywords."""

    def __init__(self) -> None:
        self._added = 0

    def add(self, key: tuple[Any, ...], plan: Function) -> None:
        if self._added >= MOST_PLANS:
            self.clear()
            self._added = 0
        self._added += 1
        self[key] = (plan, *self.get(key, ())[: _MOST_FOR_ONE_KEY - 1])


def can_plan(given: Sequence[Any], checked: Checked) -> bool:
    if not (TensorGuards and given and isinstance(given[0], Tensor)) or checked.call.watcher:
        return False
    can_compare = (isinstance(v, Tensor) or _is_constant(v) or _has_plan_key(v) for v in given)
    return all(can_compare) and is_unobserved(given)


def make_plan(
    contract: Contract,
    given: Mapping[str, Any],
    checked: Checked,
    function: Function,
    launcher: Launcher | None,
    plain_torch: bool,
) -> Function | None:
    """None if the call depends on more than layouts, as on a number that is given as a tensor."""
    plan = _Writer()
    spelled = {name: f"a{place}" for place, name in enumerate(given)}
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    holders = {name: value for name, value in given.items() if _has_plan_key(value)}
    for name, value in given.items():
        if name in holders:
            plan.require_alike(spelled[name], value)
        elif name not in tensors:
            plan.require_equal(spelled[name], value)
    for name, alias in contract.aliases.items():
        if alias in tensors:
            tensors[name], spelled[name] = tensors.pop(alias), spelled[alias]
    if any(not isinstance(checked.values[name], Tensor) for name in tensors):
        return None
    if any(isinstance(value, Tensor) for value in (checked.facts.values or {}).values()):
        return None
    plan.require_layouts(tensors, spelled, checked)
    plan.require_modes(tensors, checked, watches=not plain_torch, profiles=launcher is not None)

    def source(name: str) -> str:
        if name in holders:
            return spelled[name]
        if name not in tensors:
            return plan.constant(checked.values[name])
        text = spelled[name]
        if name in checked.casts:
            text = f"{text}.to({plan.constant(checked.casts[name])})"
        if view := (checked.facts.views or {}).get(name):
            text = f"{plan.constant(view)}({text})"
        return text

    call = checked.call
    is_fixed = call.device == "cpu" and not (checked.facts.growth or "backward" in call.features)
    if launcher is None:
        options = (f"{name}={source(name)}" for name in call.options)
        arguments = ", ".join([*map(source, contract.positional), *options])
        steps = [f"return {plan.constant(function)}({arguments})"]
    elif launcher.bare_kernel and is_fixed and empty_strided_cpu:
        outputs, results = launcher.outputs_for(checked.values)
        steps = [f"_{name} = {plan.empty_like(model)}" for name, model in outputs.items()]
        fields = {name: source(name) for name in contract.names} | {n: f"_{n}" for n in outputs}
        kernel = launcher.bare_kernel
        steps.append(f"{plan.constant(kernel)}({arguments_for(kernel, fields)})")
        steps.append(f"return {', '.join(fields[name] for name in results)}")
    else:
        function, constants, names, index = launcher.planned("backward" in call.features)
        fixed = {name: plan.constant(value) for name, value in constants.items()}
        arguments = arguments_for(function, fixed | {name: source(name) for name in names})
        steps = [f"return {plan.constant(function)}({arguments}){index}"]
    body = [f"if not ({' and '.join(plan.conditions)}): return MISS", *steps]
    parameters = ", ".join(f"a{place}" for place in range(len(given)))
    return define(contract.op, parameters, body, MISS=MISS, **plan.constants)


class _Writer:
    def __init__(self) -> None:
        self.conditions: list[str] = []
        self.constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def empty_like(self, model: Tensor | None) -> str:
        if model is None:
            return "None"
        layout = map(self.constant, (tuple(model.shape), model.stride(), model.dtype))
        return f"{self.constant(empty_strided_cpu)}({', '.join(layout)})"

    def require_alike(self, spelled: str, holder: Any) -> None:
        self.conditions.append(f"type({spelled}) is {self.constant(type(holder))}")
        self.conditions.append(f"{spelled}._plan_key == {self.constant(holder._plan_key)}")

    def require_equal(self, spelled: str, value: Any) -> None:
        if value is None or isinstance(value, (bool, torch.dtype)):
            self.conditions.append(f"{spelled} is {self.constant(value)}")
            return
        self.conditions.append(f"type({spelled}) is {self.constant(type(value))}")
        if isinstance(value, tuple):
            self.conditions.append(f"len({spelled}) == {len(value)}")
            for place, item in enumerate(value):
                self.require_equal(f"{spelled}[{place}]", item)
        elif isinstance(value, float) and value == 0:  # the two zeros are equal
            self.conditions.append(f"repr({spelled}) == {self.constant(repr(value))}")
        else:
            self.conditions.append(f"{spelled} == {self.constant(value)}")

    def require_layouts(
        self, tensors: Mapping[str, Tensor], spelled: Mapping[str, str], checked: Checked
    ) -> None:
        growth = checked.facts.growth
        growing = growth.dims if growth else {}
        # The guard takes each tensor once, and fails if one is repeated.
        firsts: dict[int, str] = {}
        for name, tensor in tensors.items():
            if (first := firsts.setdefault(id(tensor), name)) != name:
                self.conditions.append(f"{spelled[name]} is {spelled[first]}")
                if growing.get(name) != growing.get(first):
                    growing = {}
        distinct = {name: tensors[name] for name in firsts.values()}
        sizes: dict[str, list[int | None]] = {n: [*t.shape] for n, t in distinct.items()}
        strides: dict[str, list[int | None]] = {n: [*t.stride()] for n, t in distinct.items()}
        for name in growing.keys() & distinct.keys():
            sizes[name][growing[name]], strides[name] = None, [None] * len(strides[name])
        assert TensorGuards
        guards = TensorGuards(
            *distinct.values(),
            dynamic_dims_sizes=[*sizes.values()],
            dynamic_dims_strides=[*strides.values()],
        )
        self.conditions.append(
            f"{self.constant(guards.check)}({', '.join(spelled[name] for name in distinct)})"
        )
        if growth and growing:
            lengths = " == ".join(f"{spelled[n]}.shape[{int(dim)}]" for n, dim in growing.items())
            least, most = self.constant(growth.least), self.constant(growth.most)
            self.conditions.append(f"{least} <= {lengths} <= {most}")

    def require_modes(
        self, tensors: Mapping[str, Tensor], checked: Checked, watches: bool, profiles: bool
    ) -> None:
        """What the dispatch keys do not show."""
        if any(tensor.requires_grad for tensor in tensors.values()):
            self._require_same(torch.is_grad_enabled)
        if checked.call.autocast or checked.call.device not in ("cpu", "cuda"):
            self._require_same(autocast_dtype, checked.call.device)
        if checked.facts.state:
            self._require_same(checked.facts.state)
        if watches:
            self.conditions.append(NO_FORWARD_AD.format(self.constant(forward_ad)))
            # The guard overlooks the modes of make_fx and of fake tensors.
            self.conditions.append(f"not {self.constant(dispatch_modes)}()")
        if profiles:
            self.conditions.append(f"not {self.constant(profiling)}()")

    def _require_same(self, read: Function, *args: Any) -> None:
        reading = f"{self.constant(read)}({', '.join(map(self.constant, args))})"
        self.conditions.append(f"{reading} == {self.constant(read(*args))}")


def _has_plan_key(value: Any) -> bool:
    """Whether it is an object whose `_plan_key` holds all that the op's check reads of it."""
    return not isinstance(value, Tensor) and hasattr(value, "_plan_key")


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= 8 and all(map(_is_constant, value))
    return type(value) in _CONSTANT_TYPES and value == value
