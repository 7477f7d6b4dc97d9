"""Sample calls of `linear`."""

from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Arguments, Case, Draw

GRAD = ("x", "weight", "bias")


def textbook(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = x @ weight.T
    return product if bias is None else product + bias


def layer(name: str, rows: tuple[int, ...], inputs: int, outputs: int, bias: bool = True) -> Case:
    def make(draw: Draw) -> Arguments:
        weight = draw(outputs, inputs, std=max(inputs, 1) ** -0.5)
        return dict(x=draw(*rows, inputs), weight=weight, bias=draw(outputs) if bias else None)

    return Case(name, make, GRAD)


def _strided(draw: Draw) -> Arguments:
    x = draw(5, 3, 35).transpose(0, 1)[..., 1::2]
    return dict(x=x, weight=draw(9, 40)[:, 3:20], bias=draw(18)[::2])


def _transposed_and_expanded(draw: Draw) -> Arguments:
    return dict(x=draw(12, 7).t(), weight=draw(12, 9).t(), bias=draw(1).expand(9))


CASES = (
    layer("batch", (2, 17), 40, 33),
    layer("no_bias", (9,), 24, 16, bias=False),
    layer("vector", (), 19, 5),
    layer("no_rows", (2, 0), 8, 4),
    layer("no_inputs", (3,), 0, 4),
    Case("strided", _strided, GRAD),
    Case("transposed_and_expanded", _transposed_and_expanded, GRAD),
)


def probe(call: Call) -> Case:
    return layer("probe", (2, 3), 8, 8, bias="bias" in call.options)
