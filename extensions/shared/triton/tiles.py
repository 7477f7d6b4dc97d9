# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Finding, loading and storing a program's tile of the rows that `rows.py` describes.

`row` is a column of indices and `column` a row of them, so that they broadcast to the tile.
"""

import triton
import triton.language as tl


@triton.jit
def decoded(number, UNIT: tl.constexpr):
    """The product tells the compiler of the alignment, which 16-byte accesses need."""
    return (number - 3) // (2 * UNIT) * UNIT


@triton.jit
def extent(sizes, UNIT: tl.constexpr):
    """The height and the width."""
    return decoded(sizes[1], 1), decoded(sizes[0], UNIT)


@triton.jit
def place(width, BLOCK: tl.constexpr, SPLIT: tl.constexpr):
    """How many tiles down this program's is, and its first column."""
    down, start = tl.program_id(0), 0
    if SPLIT:
        across = tl.cdiv(width, BLOCK)
        down, start = down // across, down % across * BLOCK
    return down, start


@triton.jit
def rows_at(down, height, ROWS: tl.constexpr):
    return tl.cast(down, height.dtype) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def columns_from(start, BLOCK: tl.constexpr):
    return start + tl.arange(0, BLOCK)[None, :]


@triton.jit
def load(Tensor, strides, sizes, row, column, real, UNIT: tl.constexpr):
    """In the tensor's own dtype, with zeros where not `real`."""
    for dim in tl.static_range(len(sizes) - 2):
        size = decoded(sizes[dim + 2], 1)
        Tensor += (row % size).to(tl.int64) * decoded(strides[dim], UNIT)
        row = row // size
    Tensor += row.to(tl.int64) * decoded(strides[len(sizes) - 2], UNIT)
    if len(strides) == len(sizes):
        column = column.to(tl.int64) * decoded(strides[len(sizes) - 1], 1)
    return tl.load(Tensor + column, real, 0)


@triton.jit
def load_float(Tensor, strides, sizes, row, column, real, UNIT: tl.constexpr):
    return load(Tensor, strides, sizes, row, column, real, UNIT).to(tl.float32)


@triton.jit
def store(Contiguous, width, row, column, values, real):
    tl.store(Contiguous + row.to(tl.int64) * width + column, values, real)


@triton.jit
def row_sum(values):
    return tl.sum(values, 1)[:, None]


@triton.jit
def of_row(Table, COUNT: tl.constexpr, row, WHICH: tl.constexpr, height):
    """One of the numbers that an earlier kernel has stored for each row."""
    return tl.load(Table + row.to(tl.int64) * COUNT + WHICH, row < height, 0.0)
