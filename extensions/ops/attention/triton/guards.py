# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Checks, on the device, of indices that the host has not read.

The other kernels stay in bounds by themselves. Those with matrix products hold no assertion, since
a function call makes NVIDIA's compiler run `wgmma` instructions one at a time.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.ops.attention import cache_indices
from kernel_loader.extensions.ops.attention.triton.addressing import kernel

# By the number that `page_fault` gives, from 1.
PAGE_FAULTS = (cache_indices.BAD_LENGTH, cache_indices.SHORT_LENGTH, cache_indices.BAD_BLOCK)
_BAD_LENGTH, _SHORT_LENGTH, _BAD_BLOCK = map(tl.constexpr, PAGE_FAULTS)
CHUNK = tl.constexpr(1024)


@triton.jit
def page_fault(table, length, queries, room, page, pages):
    """What is wrong with one sequence of a paged cache, or 0."""
    fits = (length >= 0) & (length <= room)
    used = tl.cdiv(tl.where(fits, length, 0).to(tl.int32), page)
    fault = used * 0
    for first in range(0, used, CHUNK):
        entries = first + tl.arange(0, CHUNK)
        blocks = tl.load(table + entries, entries < used, 0)
        is_bad = (entries < used) & ((blocks < 0) | (blocks >= pages))
        fault = tl.maximum(fault, tl.max(tl.where(is_bad, 3, 0)))
    return tl.where(fits, tl.where((length > 0) & (length < queries), 2, fault), 1)


@triton.jit
def assert_no_page_fault(fault):
    tl.device_assert(fault != 1, _BAD_LENGTH)
    tl.device_assert(fault != 2, _SHORT_LENGTH)
    tl.device_assert(fault != 3, _BAD_BLOCK)


# fmt: off
@kernel
def check_pages(
    table, table_batch: tl.int64, lens, page: tl.int32, pages: tl.int64,
    queries: tl.int32, room: tl.int32, faults,
):
    """Stores each sequence's fault for the host to read, or else asserts that it has none."""
    sequence = tl.program_id(0).to(tl.int64)
    length = tl.load(lens + sequence)
    fault = page_fault(table + sequence * table_batch, length, queries, room, page, pages)
    if faults is None:
        assert_no_page_fault(fault)
    else:
        tl.store(faults + sequence, fault)


@triton.jit
def _check_totals(starts, sequences, tokens, longest, PACKED: tl.constexpr):
    tl.device_assert(tl.load(starts) == 0, "cu_seqlens must start at 0")
    for first in range(0, sequences, CHUNK):
        n = first + tl.arange(0, CHUNK)
        start = tl.load(starts + n, n < sequences, 0)
        end = tl.load(starts + n + 1, n < sequences, 0)
        tl.device_assert(end >= start, "cu_seqlens must not fall")
        tl.device_assert(end - start <= longest, "a sequence overruns max_seqlen or its row")
        if PACKED:
            tl.device_assert(end <= tokens, "the sequences overrun the tokens")


@triton.jit
def _fill_unused(data, size, value, starts, sequences, tokens):
    """The programs share the tokens past the last sequence, which have `size` elements each."""
    begin = tl.minimum(tl.maximum(tl.load(starts + sequences), 0), tokens).to(tl.int64) * size
    end = tokens.to(tl.int64) * size
    for first in range(begin + tl.program_id(0) * CHUNK, end, tl.num_programs(0) * CHUNK):
        n = first + tl.arange(0, CHUNK)
        values = tl.full([CHUNK], value, tl.float32).to(data.dtype.element_ty)
        tl.store(data + n, values, n < end)


@kernel
def check_sequences(
    starts_q, queries: tl.int32, longest_q: tl.int32, starts_k, keys: tl.int32, longest_k: tl.int32,
    sequences: tl.int32, heads: tl.int32, like_q, q_size: tl.int64, lse,
    grad_k, k_size: tl.int64, grad_v, v_size: tl.int64,
    PACKED_Q: tl.constexpr, PACKED_K: tl.constexpr,
):
    """Also fills in the results of packed tokens that belong to no sequence."""
    if tl.program_id(0) == 0:
        _check_totals(starts_q, sequences, queries, longest_q, PACKED_Q)
        _check_totals(starts_k, sequences, keys, longest_k, PACKED_K)
    if PACKED_Q:
        _fill_unused(like_q, q_size, 0.0, starts_q, sequences, queries)
        if lse is not None:
            for head in range(heads):
                own = lse + head * queries.to(tl.int64)
                _fill_unused(own, 1, -float("inf"), starts_q, sequences, queries)
    if PACKED_K and grad_k is not None:
        _fill_unused(grad_k, k_size, 0.0, starts_k, sequences, keys)
        _fill_unused(grad_v, v_size, 0.0, starts_k, sequences, keys)
