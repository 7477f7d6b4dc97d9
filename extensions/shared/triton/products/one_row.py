# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code="assignment"
"""The sums of one row of x, with no matrix instruction.

A thread takes a run of 16 stored bytes from each row of the tile, and keeps its run of x for all of
them. Each load is of 16 bytes a thread at most, and of one row, and `tl.join` stacks them in the
thread's registers. Triton gives larger loads layouts that meet only through shared memory.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.shared.triton.products.reading import (
    field,
    least_of,
    scale_of,
    small_floats,
)


@triton.jit
def one_row(X, Gain, W, Up, last, LAYOUT: tl.constexpr, TILE: tl.constexpr, RUNS: tl.constexpr):
    """(1, TILE). With `Up`, its rows alternate with those of `W`."""
    IS_FLOATS: tl.constexpr = LAYOUT.format == "floats"
    RUN: tl.constexpr = 128 // W.dtype.element_ty.primitive_bitwidth
    IS_EVEN: tl.constexpr = LAYOUT.width % (RUN * RUNS) == 0 and LAYOUT.inputs % 64 == 0
    total = tl.zeros((RUNS, TILE), tl.float32)
    for first in range(0, (LAYOUT.width + RUN - 1) // RUN, RUNS):
        runs = first + tl.arange(0, RUNS)
        if IS_FLOATS:
            columns = runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
            real = (columns < LAYOUT.width) | IS_EVEN
            values = _of_tile(W, Up, last, columns, real, "floats", LAYOUT, TILE)
            x = _gained(X, Gain, runs, LAYOUT.inputs, RUN, IS_EVEN)
            total += tl.sum(_widened(values) * x[:, :, None], 1)
        else:
            places = runs[:, None] * 4 + tl.arange(0, 4)[None, :]
            real = (places < LAYOUT.width // 4) | IS_EVEN
            words = _of_tile(W, Up, last, places, real, "words", LAYOUT, TILE)
            total += _sums(words, X, Gain, W, Up, runs, 0, LAYOUT, TILE, IS_EVEN)
            if LAYOUT.low_bits == 4:
                total += _sums(words, X, Gain, W, Up, runs, 4, LAYOUT, TILE, IS_EVEN)
    return tl.sum(total, 0)[None, :]


@triton.jit
def _sums(
    words, X, Gain, W, Up, runs,
    SHIFT: tl.constexpr, LAYOUT: tl.constexpr, TILE: tl.constexpr, IS_EVEN: tl.constexpr,
):  # fmt: skip
    """(runs, TILE), for the 16 codes that start at bit SHIFT of the bytes of (runs, 4, TILE) words.

    An integer's bits, read as a float, are a denormal. So a code is only masked, and x is scaled to
    suit its place. That holds x to 2 ** 42, so float32 has its codes converted instead.
    """
    END: tl.constexpr = LAYOUT.inputs if SHIFT > 0 else LAYOUT.width
    if SHIFT > 0:
        runs += LAYOUT.width // 16
    real, groups = (runs < END // 16) | IS_EVEN, runs >> LAYOUT.group // 32
    x = _gained(X, Gain, runs, END, 16, IS_EVEN)
    group = _of_tile(W, Up, None, groups, real, "group", LAYOUT, TILE)
    block = group
    if LAYOUT.block_bytes > 0:
        block = _of_tile(W, Up, None, groups, real, "block", LAYOUT, TILE)

    BIT: tl.constexpr = 0 if LAYOUT.high_bits > 0 else SHIFT
    MASK: tl.constexpr = (1 << LAYOUT.low_bits + LAYOUT.high_bits) - 1 << BIT
    if LAYOUT.high_bits > 0:
        high = _of_tile(W, Up, None, groups, real, "high", LAYOUT, TILE)
        if LAYOUT.group == 32:
            high = high >> ((runs & 1) * 4).to(tl.uint32)[:, None]
        high = high[:, None, :] >> (tl.arange(0, 4) * LAYOUT.high_bits).to(tl.uint32)[None, :, None]
        HIGH_MASK: tl.constexpr = ((1 << LAYOUT.high_bits) - 1) * 0x10101010
        words = words >> SHIFT & 0x0F0F0F0F | high << 4 & HIGH_MASK
    even, odd = (
        tl.join(words & MASK, words & MASK << 16),
        tl.join(words & MASK << 8, words >> 24 & MASK),
    )
    codes = tl.join(even, odd).permute(0, 2, 1, 3, 4).reshape(runs.shape[0], TILE, 16)
    shifts = (tl.arange(0, 16) % 4 % 3 * 8 + BIT).to(tl.uint32)[None, None, :]

    IS_WIDE: tl.constexpr = X.dtype.element_ty == tl.float32
    if LAYOUT.format == "mxfp4":
        values = small_floats(codes, shifts)
        if IS_WIDE:
            sums = tl.sum(values * 2.0**126 * x[:, None, :], 2)
        else:
            sums = tl.sum(values * (x * 2.0**86)[:, None, :], 2) * 2.0**40
    elif IS_WIDE:
        sums = tl.sum(((codes >> shifts).to(tl.float32) - LAYOUT.middle) * x[:, None, :], 2)
    else:
        boosts = (127 + 86 - shifts << 23).to(tl.float32, bitcast=True)
        sums = tl.sum(codes.to(tl.float32, bitcast=True) * (x[:, None, :] * boosts), 2) * 2.0**63
        if LAYOUT.middle > 0:
            sums -= LAYOUT.middle * tl.sum(x, 1)[:, None]
    sums *= scale_of(group, block, LAYOUT)
    if LAYOUT.has_least:
        sums += least_of(group, block, LAYOUT) * tl.sum(x, 1)[:, None]
    return sums


@triton.jit
def _widened(floats):
    """By its bits, a bfloat16 takes one instruction in place of two."""
    if floats.dtype == tl.bfloat16:
        wide = (floats.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = floats.to(tl.float32)
    return wide


@triton.jit
def _gained(X, Gain, runs, END: tl.constexpr, RUN: tl.constexpr, IS_EVEN: tl.constexpr):
    x = _run_of(X, runs * RUN, END, RUN, IS_EVEN)
    if Gain is not None:
        x *= _run_of(Gain, runs * RUN, END, RUN, IS_EVEN)
    return x


@triton.jit
def _run_of(Vector, starts, END: tl.constexpr, RUN: tl.constexpr, IS_EVEN: tl.constexpr):
    MOST: tl.constexpr = 128 // Vector.dtype.element_ty.primitive_bitwidth
    PIECE: tl.constexpr = MOST if MOST < RUN else RUN
    pieces = ()
    for FIRST in tl.static_range(0, RUN, PIECE):
        columns = starts[:, None] + FIRST + tl.arange(0, PIECE)[None, :]
        pieces += (_widened(tl.load(Vector + columns, (columns < END) | IS_EVEN, 0)),)
    run = _stacked(pieces).reshape(starts.shape[0], PIECE, RUN // PIECE)
    return run.permute(0, 2, 1).reshape(starts.shape[0], RUN)


@triton.jit
def _of_tile(
    W, Up, last, places, real, NAME: tl.constexpr, LAYOUT: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    """That field of each row, along a new last dimension."""
    rows = ()
    for ROW in tl.static_range(TILE):
        if Up is None:
            rows += (_of_row(W, ROW, last, places, real, NAME, LAYOUT),)
        else:
            rows += (_of_row(Up if ROW % 2 else W, ROW // 2, last, places, real, NAME, LAYOUT),)
    if len(places.shape) == 1:
        tile = _stacked(rows).reshape(places.shape[0], TILE)
    else:
        tile = _stacked(rows).reshape(places.shape[0], places.shape[1], TILE)
    return tile


@triton.jit
def _of_row(W, ROW: tl.constexpr, last, places, real, NAME: tl.constexpr, LAYOUT: tl.constexpr):
    """Floats repeat their `last` row. Planes need not, as they fill their last panel."""
    if NAME == "floats":
        offsets = tl.minimum(last, ROW) * LAYOUT.stride + places * LAYOUT.step
        found = tl.load(W + offsets, real, 0, eviction_policy="evict_first")
    elif NAME == "words":
        Words = (W + ROW * LAYOUT.stride).to(tl.pointer_type(tl.uint32))
        found = tl.load(Words + places, real, 0, eviction_policy="evict_first")
    else:
        found = field(W + ROW * LAYOUT.stride, places, real, NAME, LAYOUT)
    return found


@triton.jit
def _stacked(tensors):
    """One, two, four or eight of them, in order, along new last dimensions of size 2."""
    for _ in tl.static_range(3):
        if len(tensors) > 1:
            pairs = ()
            for FIRST in tl.static_range(len(tensors) // 2):
                pairs += (tl.join(tensors[FIRST], tensors[FIRST + len(tensors) // 2]),)
            tensors = pairs
    return tensors[0]
