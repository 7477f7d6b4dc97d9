"""`moe_combine` through our CPU kernel."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.indices import check_range
from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.torch_op import define_backward_op, define_op

LIBRARY = NativeLibrary()
_FORWARD = LIBRARY.function("moe_combine_forward", 4)
_BACKWARD = LIBRARY.function("moe_combine_backward", 6)
_INPUTS = "Tensor rows, Tensor positions, Tensor weights"


def moe_combine(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    out: Tensor = _forward(rows, positions, weights.float())
    return out


def _empty_out(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty((positions.shape[0], rows.shape[1]))


def _run_forward(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    out = _empty_out(rows, positions, weights)
    try:
        _FORWARD((out, rows, positions, weights))
    except ValueError:
        check_range("positions", positions, len(rows), "rows", skip=-1)  # names the value
        raise
    return out


def _empty_grads(
    rows: Tensor, positions: Tensor, weights: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), weights.new_zeros(weights.shape)


def _run_backward(
    rows: Tensor, positions: Tensor, weights: Tensor, grad: Tensor, for_weights: bool
) -> tuple[Tensor, Tensor]:
    grad_rows, grad_weights = _empty_grads(rows, positions, weights)
    _BACKWARD((grad, grad_rows, positions, weights, rows if for_weights else None, grad_weights))
    return grad_rows, grad_weights


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    for_weights = ctx.needs_input_grad[2]
    grad_rows, grad_weights = _backward(*ctx.saved_tensors, grad, for_weights)
    return grad_rows, None, grad_weights if for_weights else None


_forward = define_op(
    f"moe_combine({_INPUTS}) -> Tensor",
    _run_forward,
    _empty_out,
    save=_save,
    backward=_differentiate,
)
_backward = define_backward_op(
    "moe_combine",
    f"moe_combine_backward({_INPUTS}, Tensor grad, bool for_weights) -> (Tensor, Tensor)",
    _run_backward,
    _empty_grads,
)
