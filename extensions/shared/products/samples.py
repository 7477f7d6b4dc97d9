"""The independent formula of a linear layer, and sample layers."""

from torch import Tensor

from kernel_loader.extensions.core.checking.case import Arguments, Case, Draw

GRAD = ("x", "weight", "bias")


def textbook(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = x @ weight.T
    return product if bias is None else product + bias


def layer(name: str, rows: tuple[int, ...], inputs: int, outputs: int, bias: bool = True) -> Case:
    def make(draw: Draw) -> Arguments:
        weight = draw(outputs, inputs, std=max(inputs, 1) ** -0.5)
        return dict(x=draw(*rows, inputs), weight=weight, bias=draw(outputs) if bias else None)

    return Case(name, make, GRAD)
