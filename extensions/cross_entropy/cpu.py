"""`cross_entropy` through our CPU kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.cross_entropy.contract import REDUCTIONS
from kernel_loader.extensions.indices import check_range
from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.torch_op import define_backward_op, define_op

LIBRARY = NativeLibrary()
_FORWARD = LIBRARY.function("cross_entropy_forward", 5, "qqd")
_BACKWARD = LIBRARY.function("cross_entropy_backward", 5, "qqd")
_SETTINGS = "SymInt ignore_index, int reduction, float label_smoothing"


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    settings = (ignore_index, REDUCTIONS.index(reduction), label_smoothing)
    loss: Tensor = _forward(logits, target, *settings)[0]
    return loss


def _as_batches(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Two dimensions of rows, so that a language model's `logits[:, :-1]` is not copied."""
    if logits.dim() == 3:
        return logits, target
    rows = math.prod(logits.shape[:-1])
    return logits.reshape(1, rows, logits.shape[-1]), target.reshape(1, rows)


def _empty_results(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: int, label_smoothing: float
) -> tuple[Tensor, Tensor]:
    loss = logits.new_empty(() if reduction else target.shape, dtype=torch.float32)
    return loss, logits.new_empty((target.numel(), 2), dtype=torch.float32)


def _run_forward(logits: Tensor, target: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    loss, softmax = _empty_results(logits, target, *settings)
    try:
        _FORWARD((*_as_batches(logits, target), softmax, loss.view(-1), None), *settings)
    except ValueError:
        check_range("target", target, logits.shape[-1], "classes", settings[0])  # names the value
        raise
    return loss, softmax


def _empty_grad(logits: Tensor, *others: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _run_backward(
    logits: Tensor, target: Tensor, softmax: Tensor, grad_loss: Tensor, *settings: Any
) -> Tensor:
    grad = _empty_grad(logits)
    logits, target = _as_batches(logits, target)
    _BACKWARD((logits, target, softmax, grad_loss.reshape(-1), grad.view(logits.shape)), *settings)
    return grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, *ctx.settings = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(logits, target, output[1])


def _differentiate(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(*ctx.saved_tensors, grad_loss, *ctx.settings), None, None, None, None


_forward = define_op(
    f"cross_entropy(Tensor logits, Tensor target, {_SETTINGS}) -> (Tensor, Tensor)",
    _run_forward,
    _empty_results,
    save=_save,
    backward=_differentiate,
)
_backward = define_backward_op(
    "cross_entropy",
    "cross_entropy_backward(Tensor logits, Tensor target, Tensor softmax, Tensor grad_loss, "
    f"{_SETTINGS}) -> Tensor",
    _run_backward,
    _empty_grad,
)
