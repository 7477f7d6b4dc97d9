"""The losses in plain torch, which any of torch's tools can trace or differentiate."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kernel_loader.extensions.core.torch_private import functorch_active

Reduction = Literal["mean", "sum", "none"]  # in the order of cross_entropy.cpp
_CPU_CHUNK_LOGITS = 1 << 25
_ACCELERATOR_CHUNK_BYTES = 1 << 30
_BYTES_UNDER_AUTOGRAD = 12  # for each logit: its log-softmax, and a gradient on each side of that
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def chunk_tokens(
    classes: int, device: torch.device, bytes_per_logit: int = _BYTES_UNDER_AUTOGRAD
) -> int:
    """The most tokens whose logits exist at once. With under 128, the products get slow."""
    on_cpu = device.type == "cpu"
    logits = _CPU_CHUNK_LOGITS if on_cpu else _ACCELERATOR_CHUNK_BYTES // bytes_per_logit
    return max(128, logits // classes // 128 * 128)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def log_softmax(logits: Tensor) -> Tensor:
    """Given the dtype, CUDA widens float16 inside its kernel."""
    return logits.log_softmax(-1, dtype=wide_dtype(logits))


def loss_of_log_softmax(
    rows: Tensor, target: Tensor, ignore_index: int, label_smoothing: float, reduction: Reduction
) -> Tensor:
    """`rows` is a matrix, and `target` is int64."""
    loss = F.nll_loss(rows, target, ignore_index=ignore_index, reduction=reduction)
    if not label_smoothing:
        return loss
    ignored = (target == ignore_index).long()  # so class 0, the only one, where a row counts
    means = rows.sum(1, keepdim=True) / rows.shape[1]  # the gradient of `mean` is one more pass
    of_all = F.nll_loss(means, ignored, ignore_index=1, reduction=reduction)
    return (1 - label_smoothing) * loss + label_smoothing * of_all


def scaled_and_capped(logits: Tensor, logit_scale: float, softcap: float | None) -> Tensor:
    if logit_scale == 1 and not softcap:
        return logits
    logits = logits.to(wide_dtype(logits))
    if logit_scale != 1:
        logits = logits * logit_scale
    return (logits / softcap).tanh() * softcap if softcap else logits


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    logit_scale: float,
    reduction: Reduction,
) -> Tensor:
    """`linear_cross_entropy`, whose backward computes each chunk's logits again."""

    def loss_of(rows: Tensor, classes: Tensor, reduce_by: Reduction = "none") -> Tensor:
        ignored = classes == ignore_index
        rows = rows.masked_fill(ignored[:, None], 0)  # or a NaN there would spoil the weight
        logits = scaled_and_capped(F.linear(rows, weight, bias), logit_scale, softcap)
        return loss_of_log_softmax(
            log_softmax(logits), classes, ignore_index, label_smoothing, reduce_by
        )

    rows, classes = hidden[None].flatten(0, -2), target.flatten().long()
    # A trace would keep the number of chunks.
    if is_jit_tracing() or target.numel() <= (step := chunk_tokens(weight.shape[0], weight.device)):
        loss = loss_of(rows, classes, reduction)
        return loss.view(target.shape) if reduction == "none" else loss
    chunks = zip(rows.split(step), classes.split(step), strict=True)
    losses = torch.cat([_not_saved(loss_of, *chunk) for chunk in chunks])
    if reduction == "none":
        return losses.view(target.shape)
    if reduction == "sum":
        return losses.sum()
    counted: Tensor = classes != ignore_index
    return losses.where(counted, 0).sum() / counted.sum()


def _not_saved(function: Callable[..., Tensor], *inputs: Tensor) -> Any:
    if not torch.compiler.is_compiling() and functorch_active():  # which has no checkpoints
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False)
