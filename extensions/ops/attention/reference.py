"""Attention in plain torch: every option on every device, in quadratic memory.

It and the CPU kernel agree on values that are not finite. A hidden key has no effect, even if it
holds NaN. A score of -inf gets no weight, and gradients stay finite. A score of +inf makes its row
NaN, unless a softcap bounds it. An attended value that is not finite comes out in its column. A
hidden one has no effect in padding and unused cache slots, but elsewhere may give NaN.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.core.empty import zeros_from
from kernel_loader.extensions.ops.attention.dense import Geometry, attend_padded, both
from kernel_loader.extensions.ops.attention.options import Window

_LONGEST_CHAIN, _SHORT_CHAIN = 128, 64


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    if q.numel() == 0:
        out = zeros_from((*q.shape[:-1], v.shape[-1]), q.dtype, q, k, v, *options.values())
        if not options.get("return_lse"):
            return out
        return out, zeros_from((*q.shape[:-3], q.shape[-2], q.shape[-3]), torch.float32, out)
    info_q, info_kv = options.get("seq_len_info_q"), options.get("seq_len_info_kv")
    with without_autocast(q.device.type):
        if info_q is None or info_kv is None or not (info_q._is_unread or info_kv._is_unread):
            return attend_padded(attend, q, k, v, **options)
        info_q._guard("seq_len_info_q", q)
        info_kv._guard("seq_len_info_kv", k)
        if q.dim() == 4:
            return attend_padded(attend, q, k, v, **options)
        if k.shape[0] == 0:  # the padding needs a key to repeat
            k, v = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in (k, v))
        out, lse = attend_padded(attend, q, k, v, **{**options, "return_lse": True})
    assert lse is not None
    missing = q.shape[0] - out.shape[0]  # more tokens than the sequences could hold
    spare = torch.arange(q.shape[0], device=q.device) >= info_q._on(q.device)[0][-1]
    out = F.pad(out, (0, 0, 0, 0, 0, missing)).masked_fill(spare[:, None, None], 0)
    lse = F.pad(lse, (0, missing)).masked_fill(spare, -torch.inf)
    return (out, lse) if options.get("return_lse") else out


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    geometry: Geometry,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    lse_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    dtype, exact = q.dtype, torch.promote_types(q.dtype, torch.float32)
    group = q.shape[2] // k.shape[2]
    q = rearrange(q.to(exact), "b s h d -> b h s d")
    k, v = (repeat(x.to(exact), "b s h d -> b (h g) s d", g=group) for x in (k, v))

    scores = _scores(q, k, q.shape[-1] ** -0.5 if scale is None else scale, softcap)
    if alibi_slopes is not None:
        scores = scores + geometry.alibi(alibi_slopes, exact)
    visible = geometry.visible(causal, window)
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        scores, attn_mask = scores + attn_mask, attn_mask != -torch.inf
    if (visible := both(visible, attn_mask)) is not None:
        scores = scores.masked_fill(~visible, -torch.inf)

    if sinks is not None:
        sink = sinks.to(exact)[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sink], -1)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., : k.shape[2]]
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    lse = lse.masked_fill(lse == torch.inf, torch.nan)  # as that row's weights are
    if dropout_p:
        weights = torch.nn.functional.dropout(weights, dropout_p)
    out = rearrange((weights @ v).masked_fill(empty, 0), "b h s d -> b s h d")
    return out.to(dtype).contiguous(), lse.to(lse_dtype)


def _dots(q: Tensor, k: Tensor) -> Tensor:
    """A GPU sums a product in one chain, whose error grows with its length."""
    if q.shape[-1] <= _LONGEST_CHAIN:
        return q @ k.mT
    parts = zip(q.split(_SHORT_CHAIN, -1), k.split(_SHORT_CHAIN, -1), strict=True)
    dots: Tensor = functools.reduce(torch.add, (rows @ keys.mT for rows, keys in parts))
    return dots


def _scores(q: Tensor, k: Tensor, scale: float, softcap: float | None) -> Tensor:
    def capped(scores: Tensor) -> Tensor:
        return scores if softcap is None else softcap * torch.tanh(scores / softcap)

    if not torch.is_grad_enabled():
        return capped(_dots(q, k) * scale)
    # What is not finite joins as a constant, so that a key with no weight cannot reach a gradient
    # as 0 * NaN. An infinity joins before the cap, which makes it finite.
    plain = _dots(q.detach(), k.detach()) * scale
    q, k = (x.masked_fill(~x.isfinite(), 0) for x in (q, k))
    scores = capped(_dots(q, k) * scale + plain.where(plain.isinf(), 0))
    return scores + plain.where(plain.isnan(), 0)
