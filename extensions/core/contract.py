"""Checking a call against its op's declaration, once for all backends."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_loader.extensions.core import autocast
from kernel_loader.extensions.core.arguments import (
    DTYPE_NAMES,
    check_tensors,
    size_class,
    static,
    tensors_in,
)
from kernel_loader.extensions.core.call import BY_ELEMENTS, Call, Facts
from kernel_loader.extensions.core.modes import watcher
from kernel_loader.extensions.core.parameters import REQUIRED, names_taken, parameters_of, picked
from kernel_loader.extensions.core.torch_private import jit_tracing, without_jit_tracing
from kernel_loader.extensions.core.writes import protected

if TYPE_CHECKING:
    from kernel_loader.extensions.core.op import Op

Function = Callable[..., Any]
# The call's description, its positional arguments, and the options that are not at their default.
Bound = tuple[Call, tuple[Any, ...], dict[str, Any]]

_NO_FACTS = Facts()


class Checked(NamedTuple):
    call: Call
    values: dict[str, Any]  # every argument, as backends get it
    casts: Mapping[str, torch.dtype]  # what autocast did to them
    facts: Facts


class Contract:
    def __init__(self, op: "Op") -> None:
        if "reference" not in op._parts:
            raise TypeError(f"op {op.name} has no reference; decorate its formula with one")
        self.declaration, self.op = op, op.name
        self.aliases, self.reference_cost = op._aliases, op._reference_cost
        self.differentiable, self._dtype_of = op._differentiable, op._dtype_of
        self.reference = op._parts["reference"]
        self.run_sharded, self.before_raising = op._parts.get("sharded"), op._on_sharded_error
        self.signature = inspect.signature(self.reference).replace(return_annotation=REQUIRED)
        self.parameters = parameters_of(self.reference)
        if len(self.parameters) != len(self.signature.parameters):
            raise TypeError(f"the reference of {op.name} must name each parameter: no * or **")
        self.names = tuple(p.name for p in self.parameters)
        for name in filter(None, (op._dtype_of, *op._aliases, *op._aliases.values())):
            if name not in self.names:
                raise ValueError(f"op {op.name} names {name!r}, which its reference does not take")
        self.positional = tuple(p.name for p in self.parameters if _is_positional(p))
        self.defaults = {p.name: p.default for p in self.parameters if p.default is not REQUIRED}
        self._by_place = tuple(p.name for p in self.parameters if p.by_place)
        self._converters = {p.name: (p.convert, p.optional) for p in self.parameters if p.convert}
        self._for_tensors = tuple(p.name for p in self.parameters if p.kind in (Tensor, list, None))
        self._keywords = tuple(name for name in self.names if name not in self.positional)
        written = op._outputs["forward"].writes if "forward" in op._outputs else ()
        self.writes = tuple(name for name in written if name in self.names)
        # Steps may hand any argument to a launch that writes it under another name.
        self._never_cast = self.writes if self.writes == written else self.names

        self._check = op._parts.get("check")
        self._choose_casts = op._parts.get("autocast") or autocast.RULES[op._autocast_rule]
        self._for_check = self._taken("check", self._check, self.names)
        offered = ("autocast_dtype", *self.names)
        self._for_casts = self._taken("autocast", self._choose_casts, offered)

    def bind(self, /, *args: Any, **kwargs: Any) -> Bound:
        return self.checked(args, kwargs)[0]

    def checked(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Bound, Checked]:
        checked = self.check(args, kwargs)
        return self.bound(checked.call, checked.values), checked

    def bound(self, call: Call, values: Mapping[str, Any]) -> Bound:
        return call, tuple([values[n] for n in self.positional]), picked(values, call.options)

    def check(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Checked:
        given = self.named(args, kwargs)
        used = [(name, alias) for name, alias in self.aliases.items() if alias in given]
        for name, alias in used:
            value = given.pop(alias)
            if value is not None and given.get(name) is not None:
                raise TypeError(f"{name} and {alias} are the same argument; give only one")
            if value is not None:
                given[name] = value
                return self._check_under_alias(given, name, alias)
        return self._checked(given)

    def named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: args[place] for place, name in enumerate(self._by_place[: len(args)])}
        given.update(kwargs)
        fits = len(given) == len(args) + len(kwargs)
        for name in kwargs:
            fits = fits and name in self.names
        for name in self.names:
            fits = fits and (name in given or name in self.defaults)
        if not fits:
            try:
                self.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self.op}(): {error}") from None
        return given

    def _check_under_alias(self, given: dict[str, Any], name: str, alias: str) -> Checked:
        if is_dynamo_compiling():
            return self._checked(given)
        try:
            return self._checked(given)
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace(name, alias)) from None

    def _checked(self, given: dict[str, Any]) -> Checked:
        values = dict(self.defaults)
        for name, value in given.items():
            if name in self._converters:
                convert, optional = self._converters[name]
                if value is None and optional:
                    value = False if self.defaults.get(name) is False else None
                else:
                    value = convert(name, value)
            values[name] = value
        tensors = {name: tensors_in(values[name]) for name in self._for_tensors if name in given}
        device, index, features = check_tensors(tensors, self.differentiable)

        casts: dict[str, torch.dtype] = {}
        low = autocast.autocast_dtype(device)
        if low is not None:
            offered = picked({"autocast_dtype": low, **values}, self._for_casts)
            chosen = self._choose_casts(**offered).items()
            casts = {n: dtype for n, dtype in chosen if autocast.would_change(values.get(n), dtype)}
            if any([name in casts for name in self._never_cast]):
                casts = {}  # as for torch's own in-place operators: a copy would get the update
            for name, dtype in casts.items():
                values[name] = autocast.cast(values[name], dtype)
                tensors[name] = tensors_in(values[name])

        every = [tensor for found in tensors.values() for tensor in found]
        if is_dynamo_compiling() or not jit_tracing():
            facts, size = self._facts(values, every)
        else:  # sizes would be traced values
            with without_jit_tracing():
                facts, size = self._facts(values, every)
        values.update(facts.values or {})
        for name, view in (facts.views or {}).items():
            values[name] = view(values[name])

        if self._dtype_of:
            dtypes = judged_dtypes(tensors[self._dtype_of][:1], [])
        else:
            written = [tensor for name in self.writes for tensor in tensors.get(name, ())]
            dtypes = judged_dtypes(every[:1] + written, every)
        call = Call(
            device,
            index,
            dtypes[0],
            (*features, *facts.features),
            tuple([name for name in self._keywords if self._is_set(name, values[name])]),
            tuple([(name, _constants(value)) for name, value in (facts.limits or {}).items()]),
            size,
            (),
            dtypes[1:],
            low is not None,
            watcher(),
            None,
        )
        return Checked(call, values, casts, facts)

    def _facts(self, values: dict[str, Any], tensors: list[Tensor]) -> tuple[Facts, str | None]:
        found = self._check(**picked(values, self._for_check)) if self._check else None
        facts = _NO_FACTS if found is None else found
        if self.writes:
            facts = protected(self.writes, values, facts)
        if facts.size != BY_ELEMENTS:
            return facts, facts.size
        return facts, size_class(tensors[0].numel()) if tensors else None

    def _is_set(self, name: str, value: Any) -> bool:
        if name not in self.defaults:
            return True
        default = self.defaults[name]
        if default is None or value is None:
            return value is not None or default is not None
        if isinstance(value, _CONSTANTS) and value == default:  # noqa: SIM103
            return False  # torch 2.6 can branch on a symbolic value, but cannot take its `bool`
        return True

    def _taken(self, part: str, function: Function | None, offered: Any) -> tuple[str, ...]:
        return names_taken(function, offered, f"the {part} of {self.op}") if function else ()


_CONSTANTS = (bool, int, float, str, torch.dtype, torch.SymInt, torch.SymFloat)


def judged_dtypes(main: list[Tensor], every: list[Tensor]) -> tuple[str, ...]:
    """The dtypes that a backend must list: the main tensors', and each floating one's."""
    names: list[str] = []
    for tensor in main + [t for t in every if t.dtype.is_floating_point or t.dtype.is_complex]:
        if DTYPE_NAMES[tensor.dtype] not in names:
            names.append(DTYPE_NAMES[tensor.dtype])
    return tuple(names) or ("none",)


def _is_positional(parameter: Any) -> bool:
    return bool(parameter.by_place and parameter.default is REQUIRED)


def _constants(value: Any) -> tuple[Any, ...]:
    items = value if isinstance(value, tuple) else (value,)
    return tuple([item if isinstance(item, str) else static(item) for item in items])
