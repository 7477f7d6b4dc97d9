"""`linear_cross_entropy` through our CPU kernel and the fastest matrix product at hand.

A reduced loss takes its gradients in forward, while each chunk's logits exist, and backward only
scales them. With a loss for each token, backward must compute the logits again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.autocast import without_autocast
from kernel_loader.extensions.indices import check_range
from kernel_loader.extensions.linear_cross_entropy.contract import chunk_tokens
from kernel_loader.extensions.linear_cross_entropy.projection import Projection
from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.torch_op import define_backward_op, define_op

LIBRARY = NativeLibrary()
_CHUNK = LIBRARY.function("linear_cross_entropy_chunk", 4, "d")


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    early = reduction != "none" and torch.is_grad_enabled()
    wanted = [early and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    settings = (ignore_index, label_smoothing, reduction)
    loss: Tensor = _forward(hidden, weight, bias, target, *settings, wanted)[0]
    return loss


def _empty_grads(hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    """Float32, because a float16 loss is scaled only later. One that is not wanted has size 0."""
    shapes = zip((hidden.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    return [
        weight.new_empty(shape if want else (0,), dtype=torch.float32) for shape, want in shapes
    ]


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    label_smoothing: float,
    scales: Tensor,
    wanted: Sequence[bool],
) -> tuple[Tensor, list[Tensor]]:
    """Each token's loss, and the gradients of their sum weighted by `scales`."""
    if target.shape != hidden.shape[:-1]:
        raise ValueError("target must have the shape of hidden without its last dimension")
    grads = [grad.zero_() for grad in _empty_grads(hidden, weight, wanted)]
    losses = weight.new_zeros(target.shape, dtype=torch.float32)
    scales = scales.expand(target.shape).reshape(-1)
    hidden, target = hidden.reshape(target.numel(), weight.shape[1]), target.reshape(-1)
    counted = (target.long() != ignore_index).nonzero()[:, 0]  # ignored tokens cost nothing
    if not len(counted):
        return losses, grads
    chunks = counted.tensor_split(-(-len(counted) // chunk_tokens(len(weight))))
    projection = Projection(weight, bias, len(chunks[0]))
    for tokens in chunks:
        rows, classes = hidden[tokens].to(projection.dtype), target[tokens]
        logits, chunk_losses = projection.logits(rows), losses.new_empty(len(tokens))
        try:
            chunk_scales = scales[tokens] if any(wanted) else None
            _CHUNK((logits, classes, chunk_losses, chunk_scales), label_smoothing)
        except ValueError:
            check_range("target", target, len(weight), "classes", ignore_index)  # names the value
            raise
        losses.view(-1)[tokens] = chunk_losses
        if wanted[0]:
            grads[0].view(hidden.shape)[tokens] = projection.grad_hidden(logits).float()
        if wanted[1]:
            projection.add_grad_weight(grads[1], logits, rows)
        if wanted[2]:
            grads[2] += logits.sum(0)
        del logits  # before the next chunk's exist
    return losses, grads


def _run_forward(*args: Any) -> tuple[Tensor, ...]:
    hidden, weight, bias, target, ignore_index, smoothing, reduction, wanted = args
    divisor = (target.long() != ignore_index).sum() if reduction == "mean" else 1
    scale = target.new_ones((), dtype=torch.float32) / divisor
    with without_autocast("cpu"), torch.no_grad():
        losses, grads = _sweep(hidden, weight, bias, target, ignore_index, smoothing, scale, wanted)
    if reduction == "none":
        return losses, *grads
    return (losses.sum(dtype=torch.float64) / divisor).float(), *grads


def _fake_forward(*args: Any) -> tuple[Tensor, ...]:
    hidden, weight, _, target, _, _, reduction, wanted = args
    loss = weight.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)
    return loss, *_empty_grads(hidden, weight, wanted)


def _run_backward(*args: Any) -> tuple[Tensor, ...]:
    with without_autocast("cpu"), torch.no_grad():
        return tuple(_sweep(*args)[1])


def _fake_backward(hidden: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(_empty_grads(hidden, weight, others[-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.ignore_index, ctx.label_smoothing, ctx.reduction, ctx.ready = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or backward would be handed zeros as large as the weight
    ctx.save_for_backward(*tensors, *output[1:])


def _differentiate(ctx: Any, grad_loss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad_loss is None:
        return (None,) * 8
    hidden, weight, bias, target, *grads = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:3])
    # Under create_graph the early gradients would pass for constants; the backward op refuses.
    if wanted == list(ctx.ready) and not torch.is_grad_enabled():
        grads = [grad * grad_loss for grad in grads]
    else:
        if ctx.reduction == "mean":
            grad_loss = grad_loss / (target.long() != ctx.ignore_index).sum()
        settings = (ctx.ignore_index, ctx.label_smoothing)
        grads = _backward(hidden, weight, bias, target, *settings, grad_loss, wanted)
    results = [g.to(weight.dtype) if want else None for g, want in zip(grads, wanted, strict=True)]
    return *results, None, None, None, None, None


_INPUTS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor target, SymInt ignore_index, "
    "float label_smoothing"
)
_forward = define_op(
    f"linear_cross_entropy({_INPUTS}, str reduction, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    _fake_forward,
    save=_save,
    backward=_differentiate,
)
_backward = define_backward_op(
    "linear_cross_entropy",
    f"linear_cross_entropy_backward({_INPUTS}, Tensor scales, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
