"""The independent formula of a linear layer, and sample layers."""

import math
from collections.abc import Callable

from torch import Tensor

from kernel_loader.extensions.core.checking.case import Arguments, Case, Draw

GRAD = ("x", "weight", "bias")

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
}


def textbook(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = x @ weight.T
    return product if bias is None else product + bias


def layer(name: str, rows: tuple[int, ...], inputs: int, outputs: int, bias: bool = True) -> Case:
    def make(draw: Draw) -> Arguments:
        weight = draw(outputs, inputs, std=max(inputs, 1) ** -0.5)
        return dict(x=draw(*rows, inputs), weight=weight, bias=draw(outputs) if bias else None)

    return Case(name, make, GRAD)
