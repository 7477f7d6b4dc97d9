# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The Triton kernels of `moe_dispatch` and `moe_combine`.

A slot is one choice of one token. `Ids`, `Positions` and `Weights` are contiguous, by slot.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.ops.experts.contract import NO_SUCH_EXPERT
from kernel_loader.extensions.shared.triton import tiles

_NO_SUCH_EXPERT = tl.constexpr(NO_SUCH_EXPERT)


@triton.jit
def _experts_of_group(Ids, coded_slots, coded_experts, GROUP: tl.constexpr):
    """This program's slots, which of them exist, and their experts, or -1."""
    slot = tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP)
    real = slot < tiles.decoded(coded_slots, 1)
    ids = tl.load(Ids + slot, real, -1)
    known = (ids >= 0) & (ids < tiles.decoded(coded_experts, 1))
    return slot, real, tl.where(known, ids, -1).to(tl.int32)


@triton.jit
def count_groups(Counts, Positions, Ids, coded_slots, coded_experts, GROUP: tl.constexpr):
    """The first half of a counting sort. A position is as yet the rank within its group.

    `Counts` is zeros. After its first, it gets a count for each expert and group, in that order.
    """
    slot, real, expert = _experts_of_group(Ids, coded_slots, coded_experts, GROUP)
    tl.device_assert((expert >= 0) | ~real, "expert_ids holds an index that is out of range")
    index = tl.arange(0, GROUP)
    same = expert[:, None] == expert[None, :]
    rank = tl.sum((same & (index[:, None] < index[None, :])).to(tl.int32), 0)
    is_last = rank + 1 == tl.sum(same.to(tl.int32), 0)
    cell = expert.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    tl.store(Counts + 1 + cell, rank + 1, is_last & (expert >= 0))
    tl.store(Positions + slot, rank, real)


@triton.jit
def place_groups(Offsets, Starts, Positions, Ids, coded_slots, coded_experts, GROUP: tl.constexpr):
    """The second half. `Starts` has the running sums of the counts."""
    slot, real, expert = _experts_of_group(Ids, coded_slots, coded_experts, GROUP)
    groups, experts = tl.num_programs(0), tiles.decoded(coded_experts, 1)
    start = tl.load(Starts + expert.to(tl.int64) * groups + tl.program_id(0), expert >= 0, 0)
    position = start + tl.load(Positions + slot, real, 0)
    tl.debug_barrier()  # several threads may hold one slot, and all must read before one writes
    tl.store(Positions + slot, tl.where(expert >= 0, position, _NO_SUCH_EXPERT), real)
    for first in range(tl.program_id(0) * GROUP, experts + 1, groups * GROUP):
        each = first + tl.arange(0, GROUP)
        offset = tl.load(Starts + each.to(tl.int64) * groups, each <= experts)
        tl.store(Offsets + each, offset, each <= experts)


@triton.jit
def copy_to_rows(
    Rows, X, Positions, sizes, strides, coded_rows, CHOICES: tl.constexpr,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Each token is read once."""
    tokens, width = tiles.extent(sizes, UNIT)
    down, start = tiles.place(width, BLOCK, SPLIT)
    token, column = tiles.rows_at(down, tokens, ROWS), tiles.columns_from(start, BLOCK)
    x = tiles.load(X, strides, sizes, token, column, (token < tokens) & (column < width), UNIT)
    for choice in tl.range(CHOICES, loop_unroll_factor=4):
        position = tl.load(Positions + token.to(tl.int64) * CHOICES + choice, token < tokens, -1)
        kept = (position >= 0) & (position < tiles.decoded(coded_rows, 1))
        tiles.store(Rows, width, position, column, x, kept & (column < width))


@triton.jit
def sum_of_rows(
    Out, Rows, Positions, Weights, sizes, strides, coded_tokens, CHOICES: tl.constexpr,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    rows, width = tiles.extent(sizes, UNIT)
    tokens = tiles.decoded(coded_tokens, 1)
    down, start = tiles.place(width, BLOCK, SPLIT)
    token, column = tiles.rows_at(down, tokens, ROWS), tiles.columns_from(start, BLOCK)
    total, valid = tl.zeros((ROWS, BLOCK), tl.float32), tl.full((ROWS, 1), 1, tl.int1)
    for choice in tl.range(CHOICES, loop_unroll_factor=4):
        slot = token.to(tl.int64) * CHOICES + choice
        position = tl.load(Positions + slot, token < tokens, -1)
        kept = (position >= 0) & (position < rows)
        valid &= kept | (position == -1)
        term = tiles.load_float(
            Rows, strides, sizes, position, column, kept & (column < width), UNIT
        )
        if Weights is not None:
            weight = tl.load(Weights + slot, token < tokens, 0).to(tl.float32)
            term *= tl.where(kept, weight, 0.0)
        total += term
    tl.device_assert(valid, "positions holds an index that is out of range")
    total = tl.where(valid, total, float("nan"))
    tiles.store(Out, width, token, column, total, (token < tokens) & (column < width))


@triton.jit
def row_gradients(
    GradRows, Dots, GradOut, Rows, Weights, Slots, Starts, sizes, grad_strides, row_strides,
    CHOICES: tl.constexpr,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Row r was chosen by `Slots[Starts[r]:Starts[r + 1]]`, which are summed in that order.

    `Dots` gets, for each slot and block of columns, its part of the weight's gradient.
    """
    rows, width = tiles.extent(sizes, UNIT)
    down, start = tiles.place(width, BLOCK, SPLIT)
    row, column = tiles.rows_at(down, rows, ROWS), tiles.columns_from(start, BLOCK)
    real = (row < rows) & (column < width)
    first = tl.load(Starts + row, row < rows, 0)
    uses = tl.load(Starts + row + 1, row < rows, 0) - first
    if Dots is not None:
        values = tiles.load(Rows, row_strides, sizes, row, column, real, UNIT)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for use in range(0, tl.max(uses)):
        used = use < uses
        slot = tl.load(Slots + first + use, used, 0)
        token = slot // CHOICES
        grad = tiles.load_float(GradOut, grad_strides, sizes, token, column, used & real, UNIT)
        total += grad * tl.load(Weights + slot, used, 0).to(tl.float32)
        if Dots is not None:
            dot = tiles.row_sum(grad * values.to(tl.float32))
            tiles.store(Dots, tl.cdiv(width, BLOCK), slot, start // BLOCK, dot, used)
    tiles.store(GradRows, width, row, column, total, real)
