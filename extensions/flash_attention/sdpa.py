"""Attention through torch's scaled_dot_product_attention."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from kernel_loader.extensions.autocast import without_autocast
from kernel_loader.extensions.flash_attention.dense import Geometry, attend_padded, both
from kernel_loader.extensions.flash_attention.options import Window


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    with without_autocast(q.device.type):
        return attend_padded(_attend, q, k, v, **options)


def _attend(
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
) -> tuple[Tensor, None]:
    q, k, v = (rearrange(x, "b s h d -> b h s d") for x in (q, k, v))
    mask = geometry.visible(causal, window)
    if attn_mask is None or attn_mask.dtype == torch.bool:
        mask = both(mask, attn_mask)
    else:
        mask = attn_mask if mask is None else attn_mask.masked_fill(~mask, -torch.inf)
    out = torch.ops.aten.scaled_dot_product_attention(
        q, k, v, mask, dropout_p, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return rearrange(out, "b h s d -> b s h d").contiguous(), None
