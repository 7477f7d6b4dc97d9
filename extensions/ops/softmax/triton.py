# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""`scaled_masked_softmax` in Triton.

A program holds whole rows. For rows too wide for that, a first kernel leaves two totals for each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernel_loader.extensions.shared.triton import tiles
from kernel_loader.extensions.shared.triton.launch import launch
from kernel_loader.extensions.shared.triton.rows import Rows, coded, rows_of

_WIDEST = 16384
# Fused into `x * scale - peak`, the product is not rounded as the peak was, and may overflow exp.
_UNFUSED = {"enable_fp_fusion": False}


@triton.jit
def _scores(
    X, Mask, sizes, x_strides, mask_strides, scale, queries, row, column, UNIT: tl.constexpr
):
    """With minus infinity for all that is hidden, or outside the tensor."""
    height, width = tiles.extent(sizes, UNIT)
    seen = (row < height) & (column < width)
    read = seen
    if queries is not None:
        count = tiles.decoded(queries, 1)
        keys = tl.maximum(width - (count - 1 - row % count), 0)
        read = seen & (column < tl.cdiv(keys, UNIT) * UNIT)  # in whole vectors
        seen = seen & (column < keys)
    scores = tiles.load_float(X, x_strides, sizes, row, column, read, UNIT) * scale
    if Mask is not None:
        mask = tiles.load(Mask, mask_strides, sizes, row, column, read, UNIT)
        if Mask.dtype.element_ty == tl.int1:
            seen = seen & (mask != 0)
        else:
            scores += mask.to(tl.float32)
    return tl.where(seen, scores, -float("inf"))


@triton.jit
def _shift_for(peak):
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def softmax_totals(
    X, Mask, Totals, sizes, x_strides, mask_strides, scale, queries,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    height, width = tiles.extent(sizes, UNIT)
    row = tiles.rows_at(tl.program_id(0), height, ROWS)
    peak, total = tl.full((ROWS, 1), -float("inf"), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        column = tiles.columns_from(start, BLOCK)
        scores = _scores(X, Mask, sizes, x_strides, mask_strides, scale, queries, row, column, UNIT)
        higher = tl.maximum(peak, tl.max(scores, 1)[:, None])
        total = total * tl.exp(peak - _shift_for(higher)) + tl.exp(scores - _shift_for(higher))
        peak = higher
    tiles.store(Totals, 2, row, 0, _shift_for(peak), row < height)
    tiles.store(Totals, 2, row, 1, tiles.row_sum(total), row < height)


@triton.jit
def softmax(
    Out, X, Mask, Totals, sizes, x_strides, mask_strides, scale, queries,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    height, width = tiles.extent(sizes, UNIT)
    down, start = tiles.place(width, BLOCK, Totals is not None)
    row, column = tiles.rows_at(down, height, ROWS), tiles.columns_from(start, BLOCK)
    scores = _scores(X, Mask, sizes, x_strides, mask_strides, scale, queries, row, column, UNIT)
    if Totals is None:
        powers = tl.exp(scores - _shift_for(tl.max(scores, 1)[:, None]))
        total = tiles.row_sum(powers)
    else:
        powers = tl.exp(scores - tiles.of_row(Totals, 2, row, 0, height))
        total = tiles.of_row(Totals, 2, row, 1, height)
    out = powers * (1.0 / tl.where(total == 0, 1.0, total))
    tiles.store(Out, width, row, column, out, (row < height) & (column < width))


@triton.jit
def softmax_backward_totals(
    GradOut, Out, Totals, sizes, grad_strides, out_strides,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    height, width = tiles.extent(sizes, UNIT)
    row = tiles.rows_at(tl.program_id(0), height, ROWS)
    expected, total = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        column = tiles.columns_from(start, BLOCK)
        real = (row < height) & (column < width)
        out = tiles.load_float(Out, out_strides, sizes, row, column, real, UNIT)
        expected += out * tiles.load_float(GradOut, grad_strides, sizes, row, column, real, UNIT)
        total += out
    tiles.store(Totals, 2, row, 0, tiles.row_sum(expected), row < height)
    tiles.store(Totals, 2, row, 1, tiles.row_sum(total), row < height)


@triton.jit
def softmax_backward(
    GradX, scale, GradOut, Out, Totals, sizes, grad_strides, out_strides,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    height, width = tiles.extent(sizes, UNIT)
    down, start = tiles.place(width, BLOCK, Totals is not None)
    row, column = tiles.rows_at(down, height, ROWS), tiles.columns_from(start, BLOCK)
    real = (row < height) & (column < width)
    out = tiles.load_float(Out, out_strides, sizes, row, column, real, UNIT)
    grad = tiles.load_float(GradOut, grad_strides, sizes, row, column, real, UNIT)
    if Totals is None:
        expected, total = tiles.row_sum(out * grad), tiles.row_sum(out)
    else:
        expected = tiles.of_row(Totals, 2, row, 0, height)
        total = tiles.of_row(Totals, 2, row, 1, height)
    # A row with nothing left gets zeros, even from a gradient that is not finite.
    grad = tl.where(total == 0, 0.0, (grad - expected) * out * scale)
    tiles.store(GradX, width, row, column, grad, real)


def forward(x: Tensor, mask: Tensor | None, scale: float, causal: bool, out: Tensor) -> None:
    rows = rows_of(x, mask, widest=_WIDEST)
    totals, queries = _totals_for(rows, x), coded(x.shape[-2]) if causal else None
    arguments = x, mask, totals, rows.sizes, *rows.strides, float(scale), queries, *rows.constants
    if totals is not None:
        launch(softmax_totals, (rows.down,), x, *arguments, num_warps=rows.warps, **_UNFUSED)
    launch(softmax, rows.grid, x, out, *arguments, num_warps=rows.warps, **_UNFUSED)


def backward(grad_out: Tensor, out: Tensor, scale: float, grad_x: Tensor) -> None:
    rows = rows_of(grad_out, out, widest=_WIDEST)
    totals = _totals_for(rows, out)
    arguments = grad_out, out, totals, rows.sizes, *rows.strides, *rows.constants
    if totals is not None:
        launch(softmax_backward_totals, (rows.down,), out, *arguments, num_warps=rows.warps)
    launch(softmax_backward, rows.grid, out, grad_x, float(scale), *arguments, num_warps=rows.warps)


def _totals_for(rows: Rows, x: Tensor) -> Tensor | None:
    return x.new_empty(rows.height, 2, dtype=torch.float32) if rows.across > 1 else None
