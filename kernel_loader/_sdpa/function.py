"""torch's scaled_dot_product_attention, served by a `flash_attention` kernel."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.arguments import broadcasts
from kernel_loader.extensions.core.autocast import autocast_dtype, lowered
from kernel_loader.extensions.core.torch_private import (
    constant_result,
    flash_sdp_enabled,
    jit_tracing,
    math_sdp_enabled,
    stock_sdpa,
)

# The function itself: users may point its public name at ours.
TORCH_SDPA = stock_sdpa
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST_SCALE = 1e30  # beyond it, whether scores overflow depends on the order of the products


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch's function: `(..., H, S, D)` inputs, and causality aligned top-left.

    A call that no kernel could speed up, or that is not valid, goes to torch.
    """
    return attend(
        None, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def attend(
    attention: Kernel | None,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The drop-in on a given kernel, or on the default one."""
    operands = None
    if _plain_options(attn_mask, dropout_p, is_causal, scale, enable_gqa):
        operands = _operands(query, key, value, attn_mask, enable_gqa)
    if operands is None:
        return TORCH_SDPA(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    q, k, v, mask, batch = operands
    attention = kernel("flash_attention") if attention is None else attention
    # Callers `view` the result, so it must lie in memory as torch's does: like the query if
    # torch fuses the call. Otherwise it is contiguous, and they may change it before backward.
    shape, strides = q.shape, q.stride()
    fused = batch is None and _torch_fuses(q, k, v, mask, dropout_p)
    as_it_comes = shape[2] == 1 or (fused and strides[1] < strides[2] and shape[3] == v.shape[3])
    if not as_it_comes and mask is None and _heads_fold_into_batch(q, k, v):
        q, k, v = (x.view(-1, x.shape[2], 1, x.shape[3]) for x in (q, k, v))
        out = _top_left(attention, q, k, v, None, dropout_p, is_causal, scale)
        out = out.reshape(shape[0], shape[1], shape[2], -1)
    else:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = _top_left(attention, q, k, v, mask, dropout_p, is_causal, scale).transpose(1, 2)
    if not fused and out.requires_grad:  # the kernel keeps its own result for backward
        out = out.clone(memory_format=torch.contiguous_format)
    elif not as_it_comes:
        out = out.contiguous()
    return out if batch is None else out.view(*batch, *out.shape[2:])


def _top_left(
    attention: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """The kernel aligns causality bottom-right, which is the same on a square."""
    if causal and (queries := q.shape[1]) != (keys := k.shape[1]):
        if queries > keys:  # those below the square see every key
            square = attention(q[:, :keys], k, v, dropout_p=dropout_p, scale=scale, causal=True)
            rest = attention(q[:, keys:], k, v, dropout_p=dropout_p, scale=scale)
            return torch.cat([square, rest], 1)
        k, v = k[:, :queries], v[:, :queries]
    out: Tensor = attention(q, k, v, None, None, mask, dropout_p, scale, causal)
    return out


def _torch_fuses(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    """For 4-D operands that do not broadcast. Its CPU kernel takes less than the others."""
    if not q.is_cpu:
        return True
    if dropout_p > 0 or q.shape[3] != v.shape[3] or (mask is not None and mask.requires_grad):
        return False
    return q.stride(3) == 1 and k.stride(3) == 1 and v.stride(3) == 1


def _heads_fold_into_batch(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """With one head for each batch entry, the result is `(B, H, S, D)` in memory with no copy."""
    if type(q) is not Tensor or not q.is_cpu or q.shape[1] != k.shape[1]:
        return False
    return q.is_contiguous() and k.is_contiguous() and v.is_contiguous()


def _plain_options(mask: Any, dropout_p: Any, causal: Any, scale: Any, enable_gqa: Any) -> bool:
    if type(causal) is not bool or type(enable_gqa) is not bool or (causal and mask is not None):
        return False
    if not (_is_number(dropout_p) and 0 <= dropout_p < 1):
        return False
    if scale is not None and not (_is_number(scale) and -_LARGEST_SCALE <= scale <= _LARGEST_SCALE):
        return False
    return _fused_kernels_allowed() and (is_compiling() or not jit_tracing())


def _is_number(value: Any) -> bool:
    """Not a bool, which torch takes as a number and a kernel refuses."""
    return isinstance(value, float) or type(value) is int


@constant_result
def _fused_kernels_allowed() -> bool:
    """`sdpa_kernel(SDPBackend.MATH)` is how callers ask for a second derivative."""
    return flash_sdp_enabled() or not math_sdp_enabled()


Operands = tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...] | None]


def _operands(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gqa: bool) -> Operands | None:
    """As `(B, H, S, D)`, and the result's leading shape unless it is `(B, H)`. None is torch's."""
    if not (_is_dense(q) and _is_dense(k) and _is_dense(v) and (mask is None or _is_dense(mask))):
        return None
    if not (q.is_cpu and k.is_cpu and v.is_cpu and (mask is None or mask.is_cpu)) and any(
        x is not None and x.device != q.device for x in (k, v, mask)
    ):
        return None
    dtype = q.dtype
    if (
        k.dtype is not dtype
        or v.dtype is not dtype
        or (mask is not None and mask.dtype != torch.bool)
    ):
        if (low := autocast_dtype(q.device.type)) is not None:
            q, k, v = lowered(q, low), lowered(k, low), lowered(v, low)
            mask, dtype = None if mask is None else lowered(mask, low), q.dtype
        if k.dtype is not dtype or v.dtype is not dtype:
            return None
        if mask is not None and mask.dtype not in (torch.bool, dtype, torch.float32):
            return None
    if dtype not in _DTYPES or q.numel() == 0 or k.numel() == 0 or v.numel() == 0:
        return None
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if len(q_shape) == len(k_shape) == len(v_shape) == 4:
        (batch, heads, queries, dim), (k_batch, kv_heads, keys, k_dim) = q_shape, k_shape
        if (
            (batch == k_batch == v_shape[0] and dim == k_dim)
            and (kv_heads == v_shape[1] and keys == v_shape[2])
            and (heads == kv_heads or (gqa and heads % kv_heads == 0))
        ):
            fits = mask is None or _mask_fits(mask, (batch, heads, queries, keys))
            return (q, k, v, mask, None) if fits else None
    return _broadcast(q, k, v, mask, gqa)


def _broadcast(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gqa: bool) -> Operands | None:
    """Any number of batch dimensions, which may broadcast, merged into one."""
    if min(q.dim(), k.dim(), v.dim()) < (3 if gqa else 2):
        return None
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        return None
    rank = max(q.dim(), k.dim(), v.dim())
    q, k, v = (x[(None,) * (max(rank, 4) - x.dim())] for x in (q, k, v))
    heads = q.shape[-3] if gqa else max(q.shape[-3], k.shape[-3])
    kv_heads = max(k.shape[-3], v.shape[-3])
    if heads % kv_heads or not (gqa or kv_heads in (1, heads)):
        return None
    batch = [max(sizes) for sizes in zip(q.shape[:-3], k.shape[:-3], strict=True)]
    pairs = ((q, heads), (k, kv_heads), (v, kv_heads))
    if not all(broadcasts(x.shape[:-2], (*batch, count)) for x, count in pairs):
        return None
    if mask is not None:
        if not _mask_fits(mask, (*batch, heads, q.shape[-2], k.shape[-2])[-rank:]):
            return None
        if mask.dim() > 3:
            shared = math.prod(mask.shape[:-3]) == 1
            mask = (mask if shared else mask.expand(*batch, -1, -1, -1)).flatten(0, -4)
    q, k, v = (x.expand(*batch, count, -1, -1).flatten(0, -4) for x, count in pairs)
    return q, k, v, mask, (*batch, heads)[len(batch) + 3 - rank :]


def _mask_fits(mask: Tensor, scores: tuple[int, ...]) -> bool:
    return 2 <= mask.dim() <= len(scores) and broadcasts(mask.shape, scores)


def _is_dense(tensor: Any) -> bool:
    """Other subclasses, such as torch's causal biases, have their own idea of attention."""
    kind = type(tensor)
    if kind is Tensor or kind is Parameter:
        return tensor.layout is torch.strided and not tensor.is_nested
    if kind.__name__ == "DTensor" and tensor.dim() == 4:
        return all(p.is_replicate() or p.is_shard(0) or p.is_shard(1) for p in tensor.placements)
    return False
