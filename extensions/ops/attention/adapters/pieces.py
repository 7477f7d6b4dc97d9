"""Cutting a call that is too large for CUDA kernels into calls that they can index.

A batch is a side of their grid. The efficient kernel, which is also xformers', holds in 32 bits
its offsets within a batch entry, within a mask's head, and into its stream of random numbers.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.ops.attention.adapters.adapting import is_exporting, mask_part
from kernel_loader.extensions.ops.attention.options import MOST_SEQUENCES

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
Piece = tuple[Tensor, Tensor, Tensor, Tensor | None]

OFFSETS = 2**31
_ROW_PADDING = 8  # that a mask may yet be given


def attend_in_pieces(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, drops: bool
) -> Tensor:
    """On `(B, S, H, D)`. Where `causal`, a piece's last query lines up with its last key."""
    (batch, queries, heads, dim), (_, keys, _, value_dim) = q.shape, v.shape
    scores, width = heads * queries * keys if drops else 0, max(dim, value_dim)
    has_rows = mask is not None and (mask.shape[2] > 1 or (causal and queries != keys))
    row = max(mask.stride(2), keys + _ROW_PADDING) if mask is not None and has_rows else width
    if _reaches(batch, MOST_SEQUENCES + 1) or (_reaches(batch * scores, OFFSETS) and batch > 1):
        along, pieces = 0, _by_batch(q, k, v, mask)
    elif _reaches(max((queries + keys) * heads * width, scores), OFFSETS) and heads > 1:
        along, pieces = 2, _by_heads(q, k, v, mask)  # k and v may yet be copied for each head
    elif _reaches(max(queries * max(row, width), scores), OFFSETS) and queries > 1:
        along, pieces = 1, _by_queries(q, k, v, mask, causal)
    else:
        return attend(_within_reach(q), _within_reach(k), _within_reach(v), mask)
    return torch.cat([attend_in_pieces(attend, *piece, causal, drops) for piece in pieces], along)


def _reaches(size: int, limit: int) -> bool:
    """A test of a size that an exported program leaves open would bound it."""
    if is_compiling() and is_exporting():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(size >= limit)
    return size >= limit


def _within_reach(x: Tensor) -> Tensor:
    """A few heads or tokens of a large tensor still have its strides."""
    (_, tokens, heads, dim), (_, token_step, head_step, _) = x.shape, x.stride()
    if not _reaches(tokens * token_step + heads * head_step, OFFSETS):
        return x
    if tokens * dim >= OFFSETS:
        raise ValueError(
            f"k and v have {tokens} keys of {dim} elements, and this kernel needs under 2**31 "
            "elements in a head; flash_attention_triton has no such limit"
        )
    return x.clone(memory_format=torch.contiguous_format)


def _halves(size: int, step: int = 1) -> tuple[slice, slice]:
    return slice(0, size // 2 * step), slice(size // 2 * step, None)


def _by_batch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Piece]:
    return [
        (q[own], k[own], v[own], mask if mask is None or mask.shape[0] == 1 else mask[own])
        for own in _halves(q.shape[0])
    ]


def _by_heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Piece]:
    heads, groups = q.shape[2], k.shape[2]
    own_heads = _halves(groups, heads // groups) if groups > 1 else _halves(heads)
    own_groups = _halves(groups) if groups > 1 else (slice(None), slice(None))
    return [
        (
            *(q[:, :, own], k[:, :, shared], v[:, :, shared]),
            mask if mask is None or mask.shape[1] == 1 else mask[:, own],
        )
        for own, shared in zip(own_heads, own_groups, strict=True)
    ]


def _by_queries(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> list[Piece]:
    early, late = _halves(q.shape[1])
    seen = slice(0, k.shape[1] - q.shape[1] + early.stop if causal else None)
    return [
        (q[:, early], k[:, seen], v[:, seen], mask_part(mask, early, seen)),
        (q[:, late], k, v, mask_part(mask, late, slice(None))),
    ]
