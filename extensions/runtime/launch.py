"""A launch: what a backend computes in one go, with its inputs and outputs known by name."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.generated import arguments_for, define
from kernel_loader.extensions.core.parameters import Parameter, names_taken

Function = Callable[..., Any]


class Launch(NamedTuple):
    name: str  # "forward" or "backward"
    inputs: tuple[Parameter, ...]
    names: tuple[str, ...]  # of the inputs
    outputs: tuple[str, ...]
    writes: tuple[str, ...]
    allocate: Function
    allocated_from: tuple[str, ...]  # the inputs that `allocate` takes
    all_matter: bool  # its inputs are a user's arguments, so a backend may ignore none

    def allocated(self, inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
        values = dict(zip(self.names, inputs, strict=True))
        made = self.allocate(**{name: values[name] for name in self.allocated_from})
        outputs = (made,) if len(self.outputs) == 1 else tuple(made or ())
        return tuple(None if out is None else out.contiguous() for out in outputs)

    def bound_to(self, kernel: Function, owner: str) -> Function:
        """A function from all inputs, in order, to the tuple of outputs.

        The kernel takes by name what it needs; `**others` gets the other inputs. It fills in the
        outputs that it names, or names none and returns them all.
        """
        filled = self._named_outputs(kernel)
        taken = names_taken(kernel, (*self.names, *self.outputs), owner)
        taken = tuple(name for name in taken if name in self.names or name in filled)
        unused = [name for name in self.names if name not in taken] if self.all_matter else []
        if unused:
            raise TypeError(f"{owner} does not take {', '.join(unused)}")
        fields = getattr(kernel, "fields", None)
        if fields is not None:
            self._check_native(fields, taken, owner)
        known: dict[str, Any] = {"_kernel": kernel, "_allocate": self.allocate}
        given = {name: name for name in taken}
        for p in self.inputs:
            if fields is not None and p.kind is str and p.name in taken:
                known[f"_{p.name}_codes"] = {choice: i for i, choice in enumerate(p.choices)}
                given[p.name] = f"_{p.name}_codes[{p.name}]"
            if fields is not None and p.kind is float and p.optional and p.name in taken:
                known["_nan"], given[p.name] = math.nan, f"_nan if {p.name} is None else {p.name}"
        launch = f"_kernel({arguments_for(kernel, given)})"
        outputs = ", ".join(self.outputs)
        contiguous = [f"if {n} is not None: {n} = {n}.contiguous()" for n in self.outputs]
        if self.outputs and not filled:
            body = [f"{outputs} = {launch}", *contiguous]
        elif self.outputs:
            sources = arguments_for(self.allocate, {name: name for name in self.allocated_from})
            body = [f"{outputs} = _allocate({sources})"]
            body += [f"{name} = None" for name in self.outputs if name not in filled]
            body += [*contiguous, launch]
        else:
            body = [launch]
        known["_note_change"] = torch.autograd.graph.increment_version
        body += [f"if {name} is not None: _note_change({name})" for name in self.writes]
        body.append(f"return ({outputs}{',' * bool(outputs)})")
        return define(self.name, ", ".join(self.names), body, **known)

    def fills(self, kernel: Function) -> tuple[str, ...]:
        """The outputs that the kernel gives."""
        return self._named_outputs(kernel) or self.outputs

    def _named_outputs(self, kernel: Function) -> tuple[str, ...]:
        named = inspect.signature(kernel).parameters
        return tuple(name for name in self.outputs if name in named)

    def _check_native(self, fields: dict[str, str], taken: Sequence[str], owner: str) -> None:
        if self.outputs and not any(name in taken for name in self.outputs):
            raise TypeError(f"{owner} takes none of its outputs: {', '.join(self.outputs)}")
        outputs = [Parameter(name, Tensor) for name in self.outputs]
        for p in (*self.inputs, *outputs):
            allowed = _NATIVE_TYPES.get(int if p.choices and p.kind is str else p.kind, ())
            if p.name in self.writes:
                allowed = allowed[:1]  # the others may be given a copy
            if p.optional and p.kind not in (Tensor, float):
                allowed = ()
            if p.name in taken and fields[p.name] not in allowed:
                needs = " or ".join(allowed) or "passed by Python code of the backend"
                raise TypeError(f"{owner} has {fields[p.name]} {p.name}, which must be {needs}")


def native_value(parameter: Parameter, value: Any) -> Any:
    """As `bound_to` hands it to a native kernel."""
    if parameter.kind is str:
        return parameter.choices.index(value)
    return math.nan if parameter.kind is float and value is None else value


_NATIVE_TYPES: dict[Any, tuple[str, ...]] = {
    Tensor: ("Tensor", "RowTensor", "FlatTensor", "MatrixTensor"),
    bool: ("int64_t",),
    int: ("int64_t",),
    float: ("double",),
}
