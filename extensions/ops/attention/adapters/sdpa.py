"""Attention through torch's scaled_dot_product_attention, split so that masks stay small.

Windows and ALiBi go as blocks of queries, each with a mask over the keys that it can see. Under
`torch.compile` and on XLA a call is not split, so it gets one dense mask.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from kernel_loader.extensions.core.waiting import may_wait_for
from kernel_loader.extensions.ops.attention.adapters import sdpa_kernel
from kernel_loader.extensions.ops.attention.adapters.adapting import (
    CAUSAL,
    UNBOUNDED,
    adapt,
    attend_trimmed,
    mask_part,
    one_mask,
    open_empty_rows,
    zero_rows,
    zeros_in_graph,
)
from kernel_loader.extensions.ops.attention.dense import Geometry, attend_padded
from kernel_loader.extensions.ops.attention.options import Window
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo
from kernel_loader.extensions.ops.attention.unpad import Packing, attend_dense_or_packed

_BLOCK = 1024  # queries that share one mask
_CPU_WINDOW_BLOCK = 256  # smaller, because a block computes its whole rectangle
# Up to these lengths, one masked call costs less than a call for each sequence.
_SHORT_ON_CPU, _SHORT_ELSEWHERE = 16, 512


def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return adapt(_attend, q, k, v, **options)


def notes(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Iterator[str]:
    """Prepare the call as usual, but ask torch about each kernel call instead of making it."""
    given = options.get("attn_mask")
    found = []

    def ask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **arguments: Any) -> Tensor:
        found.append(sdpa_kernel.choice(q, k, v, mask, **arguments))
        if mask is not None and given is None and mask.shape[2] > 1:
            found.append("needs a dense mask for these options")
        elif mask is not None and given is not None:
            sizes = zip(mask.shape, given.shape, strict=True)
            if any(made > 1 and had == 1 for made, had in sizes):
                found.append("must expand the mask")
        return q.new_empty(*q.shape[:-1], v.shape[-1])

    flash_attention(q, k, v, kernel=ask, **options)
    yield from dict.fromkeys(found)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_len_info_q: SeqLenInfo | None = None,
    seq_len_info_kv: SeqLenInfo | None = None,
    **options: Any,
) -> Any:
    if seq_len_info_q is None or seq_len_info_kv is None:
        return attend_trimmed(_attend_batch, q, k, v, **options)
    options.update(seq_len_info_q=seq_len_info_q, seq_len_info_kv=seq_len_info_kv)
    is_unread = seq_len_info_q._is_unread or seq_len_info_kv._is_unread
    if "attn_mask" not in options and _may_split(q) and (not is_unread or may_wait_for(q)):
        longest = (seq_len_info_q.max_seqlen, seq_len_info_kv.max_seqlen)
        if min(longest) > 0 and max(longest) > (_SHORT_ON_CPU if q.is_cpu else _SHORT_ELSEWHERE):
            return attend_dense_or_packed(_attend_each, q, k, v, **options)
    return attend_padded(_attend_masked, q, k, v, **options)


def _may_split(q: Tensor) -> bool:
    """A compiler would make a new graph for each way of splitting."""
    return not is_compiling() and q.device.type != "xla"


def _attend_each(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    alibi_slopes: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Packed sequences, with one call for each run of equal lengths."""
    pairs = zip(packing[0].lengths, packing[1].lengths, strict=True)
    runs = [(len(list(run)), *lengths) for lengths, run in itertools.groupby(pairs)]
    split_q = q.split([count * queries for count, queries, _ in runs])
    split_k, split_v = (x.split([count * keys for count, _, keys in runs]) for x in (k, v))
    outs, first = [], 0
    for (count, queries, keys), *run in zip(runs, split_q, split_k, split_v, strict=True):
        if alibi_slopes is not None:
            own = alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[first : first + count]
            options["alibi_slopes"] = own
        first += count
        if queries and keys:
            batch = (x.unflatten(0, (count, -1)) for x in run)
            outs.append(attend_trimmed(_attend_batch, *batch, **options).flatten(0, 1))
        else:
            outs.append(zeros_in_graph(*run))
    return torch.cat(outs) if len(outs) > 1 else outs[0], None


def _attend_batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Window,
    attn_mask: Tensor | None,
    alibi_slopes: Tensor | None = None,
    **options: Any,
) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    if attn_mask is None and alibi_slopes is None:
        if window == UNBOUNDED:
            return sdpa_kernel.attend(q, k, v, **options)
        if window == CAUSAL and queries == keys:
            return sdpa_kernel.attend(q, k, v, is_causal=True, **options)
        if window == CAUSAL and _may_split(q) and keys <= 2 * queries:
            # torch aligns to the top left. Half of a square is less work than this rectangle.
            square = pad(q, (0, 0, 0, 0, keys - queries, 0))
            return sdpa_kernel.attend(square, k, v, is_causal=True, **options)[:, -queries:]

    options.update(window=window, alibi_slopes=alibi_slopes)
    left, right = window
    block = _CPU_WINDOW_BLOCK if q.is_cpu and left >= 0 else _BLOCK
    if not _may_split(q) or queries <= block or (window == UNBOUNDED and alibi_slopes is None):
        geometry = Geometry(queries, keys, q.device)
        return _attend_masked(q, k, v, geometry, attn_mask=attn_mask, **options)[0]
    outs = []
    for index, rows in enumerate(q.split(block, 1)):
        start = index * block
        diagonal = start + keys - queries
        end = diagonal + rows.shape[1]
        first = max(diagonal - left, 0) if left >= 0 else 0
        last = min(end + right, keys) if right >= 0 else keys
        mask = mask_part(attn_mask, slice(start, start + block), slice(first, last))
        geometry = Geometry(rows.shape[1], last - first, q.device)
        part = (rows, k[:, first:last], v[:, first:last], geometry)
        outs.append(_attend_masked(*part, attn_mask=mask, keys_ahead=last - end, **options)[0])
    return torch.cat(outs, 1)


def _attend_masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    geometry: Geometry,
    *,
    window: Window,
    attn_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    keys_ahead: int = 0,
    **options: Any,
) -> tuple[Tensor, None]:
    mask, empty = one_mask(geometry, q.dtype, window, attn_mask, alibi_slopes, keys_ahead), None
    if mask is not None and (attn_mask is not None or geometry.real_q is not None):
        mask, empty = open_empty_rows(mask)
    return zero_rows(sdpa_kernel.attend(q, k, v, mask, **options), empty), None
