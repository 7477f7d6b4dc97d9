# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernel of `grouped_linear`. Each program finds its expert in the offsets.

The rows past the last offset are one more group, which gets zeros.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.shared.triton.products.tile import multiply_tile
from kernel_loader.extensions.shared.triton.tiles import decoded

_BLOCK = tl.constexpr(128)  # offsets that are read at once


@triton.jit
def multiply_groups(
    Out, X, W, Bias, Offsets, coded_rows, coded_experts, coded_outputs, coded_stride,
    LAYOUT: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """`outputs` is the width of Out, and `stride` that from one expert's weight to the next."""
    rows, experts = decoded(coded_rows, 1), decoded(coded_experts, 1)
    outputs = decoded(coded_outputs, 1)
    COUNT: tl.constexpr = TILE // 2 if GATED else TILE
    across = tl.cdiv(outputs, COUNT)
    tile = tl.program_id(0) % across
    expert, token, tokens = _place(Offsets, tl.program_id(0) // across, experts, rows, ROWS)
    Out += token * outputs
    if expert < experts:
        UNIT: tl.constexpr = (
            128 // W.dtype.element_ty.primitive_bitwidth if LAYOUT.is_aligned else 1
        )
        Own = W + expert.to(tl.int64) * decoded(coded_stride, UNIT)
        Up, OwnBias, UpBias = None, None, None
        if Bias is not None:
            OwnBias = Bias + expert.to(tl.int64) * outputs * (2 if GATED else 1)
        if GATED:
            Up = Own + outputs.to(tl.int64) * LAYOUT.stride
            if Bias is not None:
                UpBias = OwnBias + outputs
        multiply_tile(
            X + token * LAYOUT.inputs, tokens, None, None, Own, Up, OwnBias, UpBias, True, None,
            Out, tile, outputs, LAYOUT, ACTIVATION, ROWS, TILE, STEP, PARTS,
        )  # fmt: skip
    elif expert == experts:
        own, columns = tl.arange(0, ROWS)[:, None], tile * COUNT + tl.arange(0, COUNT)[None, :]
        tl.store(
            Out + own.to(tl.int64) * outputs + columns, 0, (own < tokens) & (columns < outputs)
        )
    if tl.program_id(0) == 0:  # last, where the call of a failed assertion has no registers to save
        _check(Offsets, experts, rows)


@triton.jit
def _place(Offsets, index, experts, rows, ROWS: tl.constexpr):
    """The group of this tile of rows, its first row, and how many the group has from there on.

    A tile that no group needs gets a greater number than any group's.
    """
    group, before, passed = 0, 0, 0
    for first in range(0, experts + 1, _BLOCK):
        starts, ends = _span(Offsets, first + tl.arange(0, _BLOCK), experts, rows)
        if ROWS == 1:
            group += tl.sum((ends <= index).to(tl.int32), 0)
        else:
            tiles = tl.cdiv(tl.maximum(ends - starts, 0), ROWS).to(tl.int32)
            is_past = passed + tl.cumsum(tiles, 0) <= index
            group += tl.sum(is_past.to(tl.int32), 0)
            before += tl.sum(tl.where(is_past, tiles, 0), 0)
            passed += tl.sum(tiles, 0)
    if ROWS == 1:
        token, tokens = index.to(tl.int64), 1
    else:
        start, end = _span(Offsets, group, experts, rows)
        token = start + (index - before).to(tl.int64) * ROWS
        tokens = tl.minimum(end - token, ROWS).to(tl.int32)
    return group, token, tokens


@triton.jit
def _span(Offsets, groups, experts, rows):
    """Within the rows, whatever the offsets hold."""
    starts = tl.load(Offsets + groups, groups <= experts, rows)
    ends = tl.load(Offsets + groups + 1, groups < experts, rows)
    starts = tl.minimum(tl.maximum(starts, 0), rows).to(rows.dtype)
    return starts, tl.minimum(tl.maximum(ends, 0), rows).to(rows.dtype)


@triton.jit
def _check(Offsets, experts, rows):
    for first in range(0, experts + 1, _BLOCK):
        groups = first + tl.arange(0, _BLOCK)
        starts = tl.load(Offsets + groups, groups <= experts, rows)
        ends = tl.load(Offsets + groups + 1, groups < experts, rows)
        tl.device_assert(
            (starts <= ends) & ((groups > 0) | (starts == 0)),
            "offsets must rise from 0 to at most the number of rows of x",
        )
