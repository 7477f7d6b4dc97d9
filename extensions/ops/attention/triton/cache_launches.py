"""From the launches of the paged cache to our Triton kernels.

No grid depends on the value of an index, so a CUDA graph replays with new ones.
"""

from types import SimpleNamespace

import torch
from torch import Tensor

from kernel_loader.extensions.ops.attention.cache_indices import BAD_SLOT, may_wait
from kernel_loader.extensions.ops.attention.cache_overlap import apart_from
from kernel_loader.extensions.ops.attention.triton.cache_write import write_tokens
from kernel_loader.extensions.ops.attention.triton.guards import PAGE_FAULTS, check_pages
from kernel_loader.extensions.ops.attention.triton.problem import (
    LONGEST,
    Options,
    Pages,
    Problem,
    Side,
    alignment,
    column_stride,
    with_adjacent_columns,
)
from kernel_loader.extensions.shared.triton.launch import WITH_ASSERTIONS, launch

# Each token's slot is compared with the later ones of its launch, so a launch must stay short.
_TOKENS_AT_ONCE = 8192
_COPIED_AT_ONCE = 1024  # elements


def _attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    left: int,
    scale: float | None,
    softcap: float,
    check_indices: bool,
    out: Tensor,
) -> None:
    if not out.numel():
        return
    (batch, count, _, _), (blocks, page, _, _) = q.shape, k_cache.shape
    if block_table.shape[:-1] != (batch,) or seq_lens.shape != (batch,) or page == 0:
        raise ValueError("block_table and seq_lens must have a row for each sequence of q")
    table, room = with_adjacent_columns(block_table), min(block_table.shape[1] * page, LONGEST - 1)
    pages = Pages(table, table.stride(0), seq_lens.contiguous(), min(page, LONGEST), blocks)
    problem = Problem(
        *(with_adjacent_columns(q), k_cache, v_cache, Side(count, count), Side(room, room)),
        Options(scale, softcap, left, 0, slopes, sinks),
        pages,
    )
    if may_wait(seq_lens, check_indices):
        faults = q.new_empty(batch, dtype=torch.int32)
        launch(check_pages, (batch,), q, *pages, count, room, faults)
        if found := set(faults.tolist()) - {0}:
            raise ValueError(PAGE_FAULTS[min(found) - 1])
    elif not problem.is_decoding:
        launch(check_pages, (batch,), q, *pages, count, room, None, **WITH_ASSERTIONS)
    if problem.is_decoding:
        problem.decode(out, None)
    else:
        problem.prefill(out, None, None)


def _write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, check_indices: bool
) -> None:
    (blocks, page, heads, dim), value_dim, tokens = k_cache.shape, v_cache.shape[3], slots.numel()
    shapes = ((tokens, heads, dim), (tokens, heads, value_dim), (blocks, page, heads, value_dim))
    # A traced program may be given any tensors.
    if (k.shape, v.shape, v_cache.shape) != shapes or not (
        k.dtype == v.dtype == k_cache.dtype == v_cache.dtype
    ):
        raise ValueError("k and v must match their caches")
    if tokens and may_wait(slots, check_indices):
        lowest, highest = map(int, slots.cpu().aminmax())
        if lowest < -1 or highest >= blocks * page:
            raise ValueError(BAD_SLOT)
    k, v, slots = apart_from(k_cache, v_cache, k, v, slots.contiguous())
    tensors = (k, v, k_cache, v_cache)
    strided = [item for x in tensors for item in (x, *x.stride()[:-1], column_stride(x))]
    width = min(1 << (max(dim, value_dim) - 1).bit_length(), _COPIED_AT_ONCE)
    constants = (dim, value_dim, _COPIED_AT_ONCE // width, width, alignment(*tensors))
    for first in range(0, tokens, _TOKENS_AT_ONCE):
        launch(
            write_tokens, (min(tokens - first, _TOKENS_AT_ONCE),), k, *strided,
            slots, first, page, blocks * page, heads, *constants, **WITH_ASSERTIONS,
        )  # fmt: skip


paged_attention = SimpleNamespace(forward=_attend)
kv_cache_write = SimpleNamespace(forward=_write)
