"""Attention in plain torch: every option on every device, in quadratic memory."""

from typing import Any

import torch
from einops import rearrange, repeat
from torch import Tensor

from kernel_loader.extensions.autocast import without_autocast
from kernel_loader.extensions.flash_attention.dense import Geometry, attend_padded, both
from kernel_loader.extensions.flash_attention.options import Window


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    with without_autocast(q.device.type):
        return attend_padded(attend, q, k, v, **options)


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
) -> tuple[Tensor, Tensor]:
    dtype, exact = q.dtype, torch.promote_types(q.dtype, torch.float32)
    group = q.shape[2] // k.shape[2]
    q = rearrange(q.to(exact), "b s h d -> b h s d")
    k, v = (repeat(x.to(exact), "b s h d -> b (h g) s d", g=group) for x in (k, v))

    # NaN joins after the product, so that a masked one cannot reach a gradient as 0 * NaN.
    (q, bad_q), (k, bad_k) = _finite_part(q), _finite_part(k)
    scores = (q @ k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + bad_q + bad_k.mT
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
    if dropout_p:
        weights = torch.nn.functional.dropout(weights, dropout_p)
    out = rearrange((weights @ v).masked_fill(empty, 0), "b h s d -> b s h d")
    return out.to(dtype).contiguous(), lse.float()


def _finite_part(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with zeros for what is not finite, and for each row NaN if it had any, else 0."""
    bad = ~x.isfinite()
    poison = x.new_zeros(*x.shape[:-1], 1).masked_fill(bad.any(-1, keepdim=True), torch.nan)
    return x.masked_fill(bad, 0), poison
