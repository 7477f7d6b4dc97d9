"""Torch's memory-efficient kernel, which takes masks and float32 but no grouped heads."""

import functools

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.ops.attention.adapters.adapting import (
    CAUSAL,
    UNBOUNDED,
    attend_trimmed,
    fold_groups,
    has_few_queries,
    one_mask,
    repeat_heads,
)
from kernel_loader.extensions.ops.attention.adapters.bias import as_bias
from kernel_loader.extensions.ops.attention.adapters.layouts import with_saved_layouts
from kernel_loader.extensions.ops.attention.adapters.pieces import attend_in_pieces
from kernel_loader.extensions.ops.attention.adapters.torch_cuda.kernels import needs_statistics
from kernel_loader.extensions.ops.attention.adapters.vendor_inputs import aligned
from kernel_loader.extensions.ops.attention.dense import Geometry
from kernel_loader.extensions.ops.attention.options import Window

_CAUSAL_FROM_BOTTOM_RIGHT = 2


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    window: Window,
    scale: float,
    dropout_p: float,
) -> Tensor:
    """`window` is causal or unbounded. A row that the mask empties gives zeros by itself."""
    return attend_trimmed(
        _attend_any_size, q, k, v, window=window, attn_mask=mask, scale=scale, dropout_p=dropout_p
    )


def repeats_heads(q: Tensor, k: Tensor) -> bool:
    return q.shape[2] != k.shape[2] and not has_few_queries(q)


def _attend_any_size(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Window,
    attn_mask: Tensor | None,
    scale: float,
    dropout_p: float,
) -> Tensor:
    attend = functools.partial(with_saved_layouts, _attend, window, scale, dropout_p)
    return attend_in_pieces(attend, q, k, v, attn_mask, window == CAUSAL, dropout_p > 0)


def _attend(
    window: Window,
    scale: float,
    dropout_p: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
) -> Tensor:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    folds = heads != kv_heads and has_few_queries(q)
    # The compiler keeps a mask's rows aligned only for the operator that aligns to the top left.
    if window == CAUSAL and (folds or (mask is not None and is_compiling() and queries != keys)):
        mask, window = one_mask(Geometry(queries, keys, q.device), q.dtype, window, mask), UNBOUNDED
    if not folds:
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
    if mask is not None and (k.stride(2) == 0 or v.stride(2) == 0):
        # With these strides, a query that is alone in its block gets the wrong row of the mask.
        k, v = aligned(k), aligned(v)
    rows = q.transpose(1, 2)
    if folds:
        rows, mask = fold_groups(rows, mask, kv_heads)
    if mask is not None:
        mask = as_bias(mask, q.dtype, keys, pad_rows=True).expand(*rows.shape[:3], keys)
    keeps_lse = needs_statistics(q, k, v)
    if window == CAUSAL and queries != keys:
        out: Tensor = torch.ops.aten._efficient_attention_forward.default(
            *(q, k, v, mask, None, None, None, None, dropout_p),
            *(_CAUSAL_FROM_BOTTOM_RIGHT, keeps_lse),
            scale=scale,
        )[0]
        return out
    out = torch._scaled_dot_product_efficient_attention(
        *(rows, k.transpose(1, 2), v.transpose(1, 2), mask),
        *(keeps_lse, dropout_p, window == CAUSAL),
        scale=scale,
    )[0]
    return (out.reshape(batch, heads, queries, -1) if folds else out).transpose(1, 2)
