# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The sums of a few rows of x, by matrix instructions.

The warps share the columns in PARTS, so that a weight with few rows still fills the GPU.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.shared.triton.products.reading import values_of


@triton.jit
def few_rows(
    X, tokens, W, Up, last, LAYOUT: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """(ROWS, TILE). With `Up`, its rows alternate with those of `W`."""
    own = tl.arange(0, TILE)[None, :, None]
    if Up is None:
        Rows = W + tl.minimum(own, last) * LAYOUT.stride
    else:
        # By addresses, as AMD's compiler cannot choose between pointers for each element.
        Rows = tl.where(own % 2 == 0, W.to(tl.int64), Up.to(tl.int64)).to(W.dtype)
        if LAYOUT.is_aligned:
            Rows = tl.multiple_of(Rows, (16, 16, 16))
        Rows += tl.minimum(own // 2, last) * LAYOUT.stride
    IS_EVEN: tl.constexpr = LAYOUT.width % (PARTS * STEP) == 0 and LAYOUT.inputs % 64 == 0
    if PARTS == 1:  # with a third dimension, each warp would take a whole part
        total = tl.zeros((TILE, ROWS), tl.float32)
    else:
        total = tl.zeros((PARTS, TILE, ROWS), tl.float32)
    parts = tl.arange(0, PARTS)[:, None, None] * STEP
    columns = parts + tl.arange(0, STEP)[None, None, :]
    Stored = Rows + columns * LAYOUT.step
    for first in range(0, LAYOUT.width, PARTS * STEP):
        starts, real = first + parts, (first + columns < LAYOUT.width) | IS_EVEN
        stored = tl.load(Stored + first * LAYOUT.step, real, 0)
        if LAYOUT.low_bits == 4:
            total = _added(total, stored & 15, X, tokens, Rows, starts, 0, LAYOUT, IS_EVEN)
            total = _added(
                total, stored >> 4, X, tokens, Rows, starts, LAYOUT.width, LAYOUT, IS_EVEN
            )
        else:
            total = _added(total, stored, X, tokens, Rows, starts, 0, LAYOUT, IS_EVEN)
    if PARTS > 1:
        total = tl.sum(total, 0)
    return total.trans()


@triton.jit
def _added(
    total, stored, X, tokens, Rows, starts,
    START: tl.constexpr, LAYOUT: tl.constexpr, IS_EVEN: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = stored.shape[0]
    TILE: tl.constexpr = stored.shape[1]
    STEP: tl.constexpr = stored.shape[2]
    END: tl.constexpr = LAYOUT.inputs if START > 0 else LAYOUT.width
    own = tl.arange(0, total.shape[len(total.shape) - 1])
    columns = START + starts + tl.arange(0, STEP)[None, :, None]
    if PARTS == 1:
        columns = START + starts.reshape(1, 1) + tl.arange(0, STEP)[:, None]
    x = tl.load(X + own * LAYOUT.inputs + columns, (own < tokens) & ((columns < END) | IS_EVEN), 0)
    values = stored
    if LAYOUT.format != "floats":
        GROUPS: tl.constexpr = STEP // LAYOUT.group
        groups = (START + starts) // LAYOUT.group + tl.arange(0, GROUPS)[None, None, :]
        real = (groups < END // LAYOUT.group) | IS_EVEN
        codes = stored.reshape(PARTS, TILE, GROUPS, LAYOUT.group)
        values = values_of(codes, Rows, groups, real, LAYOUT, x.dtype).reshape(PARTS, TILE, STEP)
    if PARTS == 1:
        values = values.reshape(TILE, STEP)
    return tl.dot(values, x, total)
