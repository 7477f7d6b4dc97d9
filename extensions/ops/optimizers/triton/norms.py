# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels of norms. Chunks' sums are added in a fixed order, so the bits never vary."""

import triton
import triton.language as tl

from kernel_loader.extensions.ops.optimizers.triton.table import (
    address_of,
    in_vectors,
    load,
    own_chunk,
)


@triton.jit(do_not_specialize=["tensors"])
def chunk_squares(
    Table, tensors, Sums, DTYPE: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr
):
    tensor, first, length = own_chunk(Table, tensors, CHUNK)
    address = address_of(Table + tensor, tensors, 0, first, DTYPE)
    whole, squares = in_vectors(address, length, BLOCK), tl.zeros([BLOCK], tl.float32)
    for start in range(0, whole, BLOCK):
        values = load(address, start + tl.arange(0, BLOCK), None, DTYPE)
        squares += values * values
    total, rest = tl.sum(squares), tl.zeros([BLOCK // 4], tl.float32)
    for start in range(whole, length, BLOCK // 4):
        at = start + tl.arange(0, BLOCK // 4)
        others = load(address, at, at < length, DTYPE)
        rest += others * others
    tl.store(Sums + tl.program_id(0), total + tl.sum(rest))


@triton.jit(do_not_specialize=["chunks"])
def total_norm(Sums, chunks, Norm, BLOCK: tl.constexpr):
    tl.store(Norm, tl.sqrt(_total(Sums, 0, chunks, BLOCK)).to(tl.float32))


@triton.jit(do_not_specialize=["tensors", "chunks"])
def trust_ratios(Table, tensors, chunks, Sums, Trusts, BLOCK: tl.constexpr):
    """LAMB's, with a program for each tensor. `Sums` has a row for weights and one for moves."""
    tensor = tl.program_id(0)
    first = tl.load(Table + tensor).to(tl.int32)
    end = tl.where(tensor + 1 < tensors, tl.load(Table + tensor + 1).to(tl.int32), chunks)
    size, length = _total(Sums, first, end, BLOCK), _total(Sums + chunks, first, end, BLOCK)
    trust = tl.where((size == 0) | (length == 0), 1.0, tl.sqrt(size / length))
    tl.store(Trusts + tensor, trust.to(tl.float32))


@triton.jit
def _total(Sums, first, end, BLOCK: tl.constexpr):
    totals = tl.zeros([BLOCK], tl.float64)
    for start in range(first, end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        totals += tl.load(Sums + at, at < end, 0.0).to(tl.float64)
    return tl.sum(totals)
