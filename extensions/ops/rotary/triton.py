# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""`rotary_embedding` in Triton. A row is one head, and its gradient is the opposite turn."""

import triton
import triton.language as tl
from torch import Tensor

from kernel_loader.extensions.shared.triton import tiles
from kernel_loader.extensions.shared.triton.launch import launch
from kernel_loader.extensions.shared.triton.rows import rows_of

_WIDEST = 1024


@triton.jit
def rotary(
    X, Cos, Sin, Out, sizes, x_strides, cos_strides, sin_strides, direction,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, PARTIAL: tl.constexpr,
):  # fmt: skip
    height, width = tiles.extent(sizes, UNIT)
    down, start = tiles.place(width, BLOCK, SPLIT)
    row, column = tiles.rows_at(down, height, ROWS), tiles.columns_from(start, BLOCK)
    pair = tiles.columns_from(start // BLOCK * (BLOCK // 2), BLOCK // 2)
    real = (row < height) & (pair < PAIRS)
    cos = tiles.load_float(Cos, cos_strides, sizes, row, pair, real, UNIT)
    sin = tiles.load_float(Sin, sin_strides, sizes, row, pair, real, UNIT) * direction
    if INTERLEAVED:
        turns = (row < height) & (column < 2 * PAIRS)
        x = tiles.load_float(X, x_strides, sizes, row, column, turns, UNIT)
        a, b = tl.split(tl.reshape(x, (ROWS, BLOCK // 2, 2)))
        turned = tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (ROWS, BLOCK))
        tiles.store(Out, width, row, column, turned, turns)
    else:
        a = tiles.load_float(X, x_strides, sizes, row, pair, real, UNIT)
        b = tiles.load_float(X, x_strides, sizes, row, pair + PAIRS, real, UNIT)
        tiles.store(Out, width, row, pair, a * cos - b * sin, real)
        tiles.store(Out, width, row, pair + PAIRS, a * sin + b * cos, real)
    if PARTIAL:
        rest = column + 2 * PAIRS
        passes = (row < height) & (rest < width)
        kept = tiles.load(X, x_strides, sizes, row, rest, passes, UNIT)
        tiles.store(Out, width, row, rest, kept, passes)


def forward(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, out: Tensor) -> None:
    _turn(x, cos, sin, interleaved, 1.0, out)


def backward(grad_out: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, grad_x: Tensor) -> None:
    _turn(grad_out, cos, sin, interleaved, -1.0, grad_x)


def _turn(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: float, out: Tensor
) -> None:
    pairs = cos.shape[-1]
    if x.dim() != 4 or 2 * pairs > x.shape[-1]:
        raise ValueError("x must be (B, S, H, D), and the tables R/2 wide with R <= D")
    rows = rows_of(x, cos, sin, widest=_WIDEST, span=pairs)
    launch(
        rotary, rows.grid, x,
        x, cos, sin, out, rows.sizes, *rows.strides, direction,
        *rows.constants, rows.across > 1, pairs, interleaved, 2 * pairs < rows.width,
        num_warps=rows.warps // 2,  # each half of a tile must fill the threads
    )  # fmt: skip
