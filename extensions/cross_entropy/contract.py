"""The signature and checks of `cross_entropy`."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_dtype,
    check_tensors,
    dtype_name,
    finite_number,
    size_class,
    whole_number,
)
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Bound, Contract

REDUCTIONS = ("none", "mean", "sum")  # in the order of Reduction in cpu.cpp


def bind(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Bound:
    device, index, features = check_tensors(("logits", "target"), logits, target)
    check_dtype("logits", logits, FLOAT_DTYPES)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; it needs at least one class")
    check_target(target, "logits", logits)
    options = loss_options(ignore_index, label_smoothing, reduction)
    if "label_smoothing" in options:
        features.append("label_smoothing")
    size = size_class(logits.numel())
    call = Call(device, index, dtype_name(logits), tuple(features), tuple(options), size=size)
    return call, (logits, target), options


def check_target(target: Tensor, name: str, rows: Tensor) -> None:
    check_dtype("target", target, INDEX_DTYPES)
    if target.shape != rows.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}; it must be {tuple(rows.shape[:-1])}, "
            f"the shape of {name} without its last dimension"
        )


def loss_options(ignore_index: int, label_smoothing: float, reduction: str) -> dict[str, Any]:
    """Those that are not at their default."""
    options: dict[str, Any] = {}
    if (ignore_index := whole_number("ignore_index", ignore_index)) != -100:
        if not -(2**63) <= ignore_index < 2**63:
            raise ValueError(f"ignore_index is {ignore_index}; it must fit in 64 bits")
        options["ignore_index"] = ignore_index
    if (label_smoothing := finite_number("label_smoothing", label_smoothing)) != 0:
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing is {label_smoothing}; it must be from 0 to 1")
        options["label_smoothing"] = label_smoothing
    if reduction != "mean":
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
        options["reduction"] = reduction
    return options


CONTRACT = Contract("cross_entropy", bind)
