"""The reference of `linear_cross_entropy` in an eager call: the sweep, on torch's own operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.ops.losses.formulas import (
    Reduction,
    log_softmax,
    loss_of_log_softmax,
    wide_dtype,
)
from kernel_loader.extensions.ops.losses.gradients import (
    Gradients,
    empty_gradients,
    empty_loss,
    head_gradients,
    may_work_in_place,
    taken_early,
)
from kernel_loader.extensions.ops.losses.sweep import Scoring, Sweep

_BLOCK_LOGITS = 1 << 25  # the most that are float32 at once, so that a chunk may be far larger
_TENSORS = ("hidden", "weight", "bias", "target")


def swept_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    label_smoothing: float,
    softcap: float,
    logit_scale: float,
    reduction: Reduction,
) -> Tensor:
    scoring = Scoring(ignore_index, label_smoothing, softcap, logit_scale)
    early = taken_early(reduction, hidden, weight, bias)
    tensors = [hidden, weight, bias, target]
    if any(map(wants_grad, tensors)):  # autograd cannot save what was made in inference mode
        tensors = [x.clone() if x is not None and x.is_inference() else x for x in tensors]
    apply: Callable[..., Tensor] = _SweptLoss.apply
    return apply(*tensors, scoring, reduction, early)


class _SweptLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.scoring, ctx.reduction, taken = arguments
        hidden, weight, _, target = tensors
        loss = empty_loss(target, ctx.reduction, wide_dtype(weight))
        early = empty_gradients(hidden, weight, *taken)
        inputs = dict(zip(_TENSORS, tensors, strict=True)) | ctx.scoring._asdict()
        _SWEEP.forward(loss, early[0], early[1], early[2], ctx.reduction, **inputs)
        ctx.save_for_backward(*tensors, *early)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs = dict(zip(_TENSORS, saved, strict=False)) | ctx.scoring._asdict()
        early = None if ctx.reduction == "none" else saved[len(_TENSORS) :]
        again = _sweep_again if may_work_in_place(grad_loss) else None
        wanted = ctx.needs_input_grad[:3]
        grads = head_gradients(again, grad_loss, early, wanted, ctx.reduction, inputs)
        return *grads, None, None, None, None


def _sweep_again(
    wants_hidden: bool, wants_weight: bool, wants_bias: bool, **inputs: Any
) -> Gradients:
    wanted = (wants_hidden, wants_weight, wants_bias)
    grads = empty_gradients(inputs["hidden"], inputs["weight"], *wanted)
    _SWEEP.backward(*grads, **inputs)
    return grads


class _TorchSweep(Sweep):
    def _score(
        self, logits: Tensor, target: Tensor, scales: Tensor | None, scoring: Scoring
    ) -> Tensor:
        target, step = target.long(), max(1, _BLOCK_LOGITS // logits.shape[1])
        losses = []
        for first in range(0, len(logits), step):
            rows = slice(first, first + step)
            block_scales = None if scales is None else scales[rows]
            losses.append(_score_block(logits[rows], target[rows], block_scales, scoring))
        return torch.cat(losses)


def _score_block(logits: Tensor, target: Tensor, scales: Tensor | None, scoring: Scoring) -> Tensor:
    ignore_index, smoothing, softcap, logit_scale = scoring
    scores = logits
    if softcap or logit_scale != 1:
        scores = logits.to(wide_dtype(logits)).mul_(logit_scale / (softcap or 1))
    rows = log_softmax(scores.tanh_() * softcap if softcap else scores)
    losses = loss_of_log_softmax(rows, target, ignore_index, smoothing, "none")
    if scales is None:
        return losses
    grad = rows.exp_()
    if smoothing:
        grad -= smoothing / logits.shape[1]
    chosen = target.masked_fill(target == ignore_index, 0)[:, None]  # its scale is 0
    grad.scatter_(1, chosen, grad.gather(1, chosen) - (1 - smoothing))
    if softcap:
        grad = torch.ops.aten.tanh_backward(grad, scores)
    torch.mul(grad, (scales if logit_scale == 1 else scales * logit_scale)[:, None], out=logits)
    return losses


_SWEEP = _TorchSweep()
