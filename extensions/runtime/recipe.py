"""An op's launches and gradient, worked out from its declaration and shared by its backends."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.contract import Contract
from kernel_loader.extensions.core.op import Outputs
from kernel_loader.extensions.core.parameters import (
    Parameter,
    names_taken,
    parameters_of,
    takes_any_keyword,
)
from kernel_loader.extensions.runtime.launch import Launch

Function = Callable[..., Any]


class Recipe:
    def __init__(self, contract: Contract) -> None:
        op = contract.declaration
        if "forward" not in op._outputs:
            raise TypeError(f"op {op.name} declares no outputs, which launches need")
        self.contract, self.op = contract, op.name
        self.steps, self.gradient = op._parts.get("steps"), op._parts.get("gradient")
        self.saved_only_for = op._saved_only_for
        self.results = op._outputs["forward"].results
        self.forward = self._forward(op._outputs["forward"])
        self.differentiable = (
            contract.differentiable
            and not self.forward.writes
            and all(p.kind is not list for p in self.forward.inputs)
        )
        # All that a gradient may ask for.
        self.offered = (
            *self.forward.inputs,
            *(Parameter(name, Tensor, optional=True) for name in self.forward.outputs),
            *(Parameter(f"grad_{name}", Tensor) for name in self.results),
            *(Parameter(f"wants_{p.name}", bool) for p in self.forward.inputs if p.kind is Tensor),
        )
        self.backward_is_implied = "backward" not in op._outputs
        self.backward: Launch | None = None
        if not self.backward_is_implied:
            self.backward = self._declared("backward", op._outputs["backward"])
        elif self.differentiable and not self.gradient:
            self.backward = self._implied_backward()
        if self.steps:
            offered = ("kernels", *contract.names)
            self.for_steps = names_taken(self.steps, offered, f"the steps of {self.op}")

    def _forward(self, outputs: Outputs) -> Launch:
        if self.steps:
            return self._declared("forward", outputs)
        owner = f"the outputs of {self.op}"
        taken = names_taken(outputs.allocate, self.contract.names, owner)
        return self._launch("forward", self.contract.parameters, outputs, taken, True)

    def _declared(self, name: str, outputs: Outputs) -> Launch:
        """Its inputs are the allocator's parameters; `**others` stands for the forward's."""
        inputs = parameters_of(outputs.allocate)
        taken = tuple(p.name for p in inputs)
        if name == "backward" and takes_any_keyword(outputs.allocate):
            inputs += tuple(p for p in self.forward.inputs if p.name not in taken)
        return self._launch(name, inputs, outputs, taken, False)

    def _implied_backward(self) -> Launch:
        """It may read anything of the forward, and fills a gradient like each floating input."""
        tensors = tuple(p.name for p in self.forward.inputs if p.kind is Tensor)

        def allocate(**inputs: Tensor | None) -> Any:
            made = tuple(map(_gradient_like, inputs.values()))
            return made[0] if len(made) == 1 else made

        outputs = Outputs(allocate, tuple(f"grad_{name}" for name in tensors), (), ())
        return self._launch("backward", self.offered, outputs, tensors, False)

    def _launch(
        self,
        name: str,
        inputs: tuple[Parameter, ...],
        outputs: Outputs,
        taken: tuple[str, ...],
        all_matter: bool,
    ) -> Launch:
        names, made = tuple(p.name for p in inputs), (*outputs.results, *outputs.internal)
        for p in inputs:
            if p.kind is None:
                raise TypeError(
                    f"{p.name} of {self.op} must be annotated as Tensor, list[Tensor], bool, int, "
                    "float, str or a Literal, for a launch to take it"
                )
        for output in made:
            if output in names or not output.isidentifier():
                raise ValueError(f"output {output!r} of {self.op} must be a name of its own")
        for written in outputs.writes:
            if written not in names:
                raise ValueError(f"{self.op} writes {written!r}, which is not among its inputs")
        return Launch(
            name, inputs, names, made, outputs.writes, outputs.allocate, taken, all_matter
        )


@functools.cache
def recipe_of(contract: Contract) -> Recipe:
    return Recipe(contract)


def _gradient_like(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point():
        return None
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
