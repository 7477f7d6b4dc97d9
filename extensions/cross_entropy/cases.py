"""Sample calls of `cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Arguments, Case, Draw

GRAD = ("logits",)


def textbook(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    surprise = -logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    counted = target.long() != ignore_index
    losses = surprise.gather(-1, (target.long() * counted)[..., None])[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * surprise.mean(-1)
    losses = losses.where(counted, 0)
    if reduction == "none":
        return losses
    return losses.sum() / counted.sum() if reduction == "mean" else losses.sum()


def targets(draw: Draw, rows: tuple[int, ...], classes: int, ignored: float, mark: int) -> Tensor:
    """Random classes, of which the share `ignored` is replaced by `mark`."""
    return draw.integers(0, classes, *rows).masked_fill(draw.bools(*rows, true=ignored), mark)


def probe_options(call: Call) -> dict[str, Any]:
    samples = dict(ignore_index=1, label_smoothing=0.2, reduction="sum")
    return {name: value for name, value in samples.items() if name in call.options}


def loss(
    name: str, rows: tuple[int, ...], classes: int, ignored: float = 0.0, **options: Any
) -> Case:
    def make(draw: Draw) -> Arguments:
        target = targets(draw, rows, classes, ignored, options.get("ignore_index", -100))
        return dict(logits=draw(*rows, classes), target=target, **options)

    return Case(name, make, GRAD)


def _shifted(draw: Draw) -> Arguments:
    target = draw.integers(0, 37, 2, 6).int()
    return dict(logits=draw(2, 6, 40)[:, :-1, 3:], target=target[:, 1:], reduction="none")


def _transposed(draw: Draw) -> Arguments:
    return dict(logits=draw(21, 5).t(), target=draw.integers(0, 21, 1).expand(5))


def _masked_classes(draw: Draw) -> Arguments:
    logits = draw(3, 1100)
    logits[0, :1050] = logits[1, 5:1060] = -torch.inf
    return dict(logits=logits, target=draw.integers(1060, 1100, 3), reduction="none")


def _large_logits(draw: Draw) -> Arguments:
    logits = draw(4, 1500, std=30) - 9000
    return dict(logits=logits, target=logits.argmax(-1), label_smoothing=0.1, reduction="none")


CASES = (
    loss("mean", (19,), 101, ignored=0.3),
    loss("smoothed_sum", (2, 3), 2500, 0.3, label_smoothing=0.1, reduction="sum", ignore_index=7),
    loss("each_row", (2, 3, 4), 3, ignored=0.3, reduction="none"),
    loss("one_row", (), 17),
    loss("all_ignored", (3,), 9, ignored=1.0),
    loss("no_rows", (0,), 9, reduction="sum"),
    Case("shifted", _shifted, GRAD),
    Case("transposed", _transposed, GRAD),
    Case("masked_classes", _masked_classes, GRAD, extreme=True),
    Case("large_logits", _large_logits, GRAD, extreme=True),
)


def probe(call: Call) -> Case:
    return loss("probe", (8,), 5, ignored=0.3, **probe_options(call))
