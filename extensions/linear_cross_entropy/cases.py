"""Sample calls of `linear_cross_entropy`."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Arguments, Case, Draw
from kernel_loader.extensions.cross_entropy import cases as cross_entropy
from kernel_loader.extensions.linear import cases as linear

GRAD = ("hidden", "weight", "bias")


def textbook(
    hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    return cross_entropy.textbook(linear.textbook(hidden, weight, bias), target, **options)


def head(
    name: str,
    tokens: tuple[int, ...],
    width: int,
    classes: int,
    bias: bool = False,
    ignored: float = 0.3,
    **options: Any,
) -> Case:
    def make(draw: Draw) -> Arguments:
        layer = linear.layer(name, tokens, width, classes, bias).make(draw)
        mark = options.get("ignore_index", -100)
        target = cross_entropy.targets(draw, tokens, classes, ignored, mark)
        return dict(hidden=layer.pop("x"), target=target, **layer, **options)

    return Case(name, make, GRAD)


def _strided(draw: Draw) -> Arguments:
    target = draw.integers(0, 21, 2, 6).int()[:, 1:]
    hidden, weight = draw(2, 6, 16)[:, :-1, ::2], draw(8, 21, std=0.3).t()
    return dict(hidden=hidden, weight=weight, target=target, bias=draw(42)[::2], reduction="sum")


CASES = (
    head("mean", (19,), 24, 101),
    head(
        "smoothed_sum", (2, 9), 16, 50, True, label_smoothing=0.1, reduction="sum", ignore_index=7
    ),
    head("each_token", (3, 7), 9, 33, True, reduction="none"),
    head("one_token", (), 8, 17, ignored=0.0),
    head("all_ignored", (3,), 8, 9, True, ignored=1.0),
    head("no_tokens", (0,), 8, 9, reduction="sum"),
    Case("strided", _strided, GRAD),
)


def probe(call: Call) -> Case:
    return head("probe", (8,), 8, 5, "bias" in call.options, **cross_entropy.probe_options(call))
