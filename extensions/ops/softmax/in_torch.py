"""`scaled_masked_softmax` in torch's operators, whose own softmax makes an empty row NaN."""

import math
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.modes import is_unobserved, watcher


def masked_softmax(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """In the dtype of x plus the mask."""
    if is_unobserved((x, mask)) and not watcher():
        out: Tensor = _Eager.apply(x, mask, scale, causal)  # type: ignore[no-untyped-call]
        return out
    scores = _scores(x, mask, scale, causal)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def _scores(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """A new tensor, with minus infinity for all that is hidden."""
    kept, added = (mask, None) if mask is not None and mask.dtype == torch.bool else (None, mask)
    if causal:
        queries, keys = x.shape[-2:]
        seen = torch.ones(queries, keys, dtype=torch.bool, device=x.device).tril(keys - queries)
        kept = seen if kept is None else kept & seen
    scores = x if scale == 1 and (mask is not None or causal) else x * scale
    if added is not None:
        scores = scores + added
    return scores if kept is None else scores.where(kept, -math.inf)


class _Eager(torch.autograd.Function):
    """Spends no pass on empty rows: their whole share goes to the first column, which is cleared.

    In any other row, the least finite score gets a share of zero, as minus infinity does.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        scores = _scores(x, mask, scale, causal)
        first = scores[..., :1]
        hidden = first == -math.inf
        first.copy_(first.clamp(min=torch.finfo(scores.dtype).min))
        out = scores.softmax(-1)
        first = out[..., :1]
        empty = hidden & (first == 1) if any(ctx.needs_input_grad) else None
        first.copy_(first * ~hidden)  # a NaN stays
        ctx.save_for_backward(out, empty)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (out, empty), (wants_x, wants_mask, _, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad_out = torch.where(empty, 0, grad_out)  # which may not be finite there
        grad_scores = torch._softmax_backward_data(grad_out, out, -1, out.dtype)
        grad_x = grad_scores * ctx.scale if wants_x and ctx.scale != 1 else grad_scores
        return grad_x if wants_x else None, grad_scores if wants_mask else None, None, None
