# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The norms' Triton kernels. With `CENTRED` they subtract the mean.

A program holds whole rows. For rows too wide for that, `norm_statistics` runs first. Backward
finds the statistics again, from a row that it must read anyway.
"""

import triton
import triton.language as tl

from kernel_loader.extensions.shared.triton import tiles

# For each row: its mean, what rounding took from that, the reciprocal of its deviation, and the
# means of the weighted gradient with the normed row and alone.
STATISTICS = tl.constexpr(5)


@triton.jit
def _mean(values, width):
    """Rounded exactly, so that a constant row is left with zeros."""
    return tl.div_rn(tiles.row_sum(values), width.to(tl.float32))


@triton.jit
def _input(X, Residual, x_strides, residual_strides, sizes, row, column, real, UNIT: tl.constexpr):
    x = tiles.load_float(X, x_strides, sizes, row, column, real, UNIT)
    if Residual is not None:
        x += tiles.load_float(Residual, residual_strides, sizes, row, column, real, UNIT)
        x = x.to(X.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def _parameter(Parameter, column, width):
    return tl.load(Parameter + column, column < width, 0.0).to(tl.float32)


@triton.jit
def _normed(x, X, Statistics, row, real, height, width, eps, CENTRED: tl.constexpr):
    """And the reciprocal of the deviation."""
    if Statistics is None:
        if CENTRED:
            x = tl.where(real, x - _mean(x, width), 0.0)
            if X.dtype.element_ty == tl.float32:  # a large mean has no more digits than x
                x = tl.where(real, x - _mean(x, width), 0.0)
        inverse = tl.rsqrt(_mean(x * x, width) + eps)
    else:
        if CENTRED:
            x -= tiles.of_row(Statistics, STATISTICS, row, 0, height)
            x -= tiles.of_row(Statistics, STATISTICS, row, 1, height)
        inverse = tiles.of_row(Statistics, STATISTICS, row, 2, height)
    return x * inverse, inverse


@triton.jit
def norm_statistics(
    X, Residual, GradOut, Weight, Statistics, sizes, x_strides, residual_strides, grad_strides, eps,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTRED: tl.constexpr,
):  # fmt: skip
    height, width = tiles.extent(sizes, UNIT)
    row, zeros = tiles.rows_at(tl.program_id(0), height, ROWS), tl.zeros((ROWS, BLOCK), tl.float32)
    mean, lost = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    if CENTRED:
        sums = zeros
        for start in range(0, width, BLOCK):
            column = tiles.columns_from(start, BLOCK)
            real = (row < height) & (column < width)
            sums += _input(X, Residual, x_strides, residual_strides, sizes, row, column, real, UNIT)
        mean = _mean(sums, width)

    sums, squares, products, grads = zeros, zeros, zeros, zeros
    for start in range(0, width, BLOCK):
        column = tiles.columns_from(start, BLOCK)
        real = (row < height) & (column < width)
        x = _input(X, Residual, x_strides, residual_strides, sizes, row, column, real, UNIT)
        if CENTRED:
            x = tl.where(real, x - mean, 0.0)
            sums += x
        squares += x * x
        if GradOut is not None:
            grad = tiles.load_float(GradOut, grad_strides, sizes, row, column, real, UNIT)
            if Weight is not None:
                grad *= _parameter(Weight, column, width)
            products += grad * x
            grads += grad

    if CENTRED:
        lost = _mean(sums, width)
    variance = _mean(squares, width) - lost * lost
    inverse = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
    tiles.store(Statistics, STATISTICS, row, 0, mean, row < height)
    tiles.store(Statistics, STATISTICS, row, 1, lost, row < height)
    tiles.store(Statistics, STATISTICS, row, 2, inverse, row < height)
    if GradOut is not None:
        along, level = _mean(products, width), _mean(grads, width)
        if CENTRED:
            along -= lost * level
        tiles.store(Statistics, STATISTICS, row, 3, along * inverse, row < height)
        tiles.store(Statistics, STATISTICS, row, 4, level, row < height)


@triton.jit
def norm(
    X, Residual, Weight, Bias, Statistics, Out, Sum, sizes, x_strides, residual_strides, eps,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTRED: tl.constexpr,
):  # fmt: skip
    height, width = tiles.extent(sizes, UNIT)
    down, start = tiles.place(width, BLOCK, Statistics is not None)
    row, column = tiles.rows_at(down, height, ROWS), tiles.columns_from(start, BLOCK)
    real = (row < height) & (column < width)
    x = _input(X, Residual, x_strides, residual_strides, sizes, row, column, real, UNIT)
    if Sum is not None:
        tiles.store(Sum, width, row, column, x, real)
    out, _ = _normed(x, X, Statistics, row, real, height, width, eps, CENTRED)
    if Weight is not None:
        out *= _parameter(Weight, column, width)
    if Bias is not None:
        out += _parameter(Bias, column, width)
    tiles.store(Out, width, row, column, out, real)


@triton.jit
def norm_backward(
    X, GradOut, GradSum, Weight, Statistics, GradX, WeightSums, BiasSums,
    sizes, x_strides, grad_strides, grad_sum_strides, eps, parts,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CENTRED: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Each of `parts` takes tiles in turn, and leaves one row of sums for each parameter."""
    height, width = tiles.extent(sizes, UNIT)
    part, start = tiles.place(width, BLOCK, Statistics is not None)
    column = tiles.columns_from(start, BLOCK)
    if Weight is not None:
        weight = _parameter(Weight, column, width)
    weight_sums, bias_sums = (
        tl.zeros((ROWS, BLOCK), tl.float32),
        tl.zeros((ROWS, BLOCK), tl.float32),
    )
    for down in tl.range(part, tl.cdiv(height, ROWS), tiles.decoded(parts, 1), num_stages=STAGES):
        row = tiles.rows_at(down, height, ROWS)
        real = (row < height) & (column < width)
        x = tiles.load_float(X, x_strides, sizes, row, column, real, UNIT)
        grad = tiles.load_float(GradOut, grad_strides, sizes, row, column, real, UNIT)
        if GradSum is not None:  # asked for early, it arrives during the reductions
            grad_sum = tiles.load(GradSum, grad_sum_strides, sizes, row, column, real, UNIT)
        normed, inverse = _normed(x, X, Statistics, row, real, height, width, eps, CENTRED)
        if WeightSums is not None:  # with no eps, a row past the end is NaN
            weight_sums += tl.where(row < height, grad * normed, 0.0)
        if BiasSums is not None:
            bias_sums += grad
        if Weight is not None:
            grad *= weight
        if Statistics is None:
            along, level = _mean(grad * normed, width), _mean(grad, width)
        else:
            along = tiles.of_row(Statistics, STATISTICS, row, 3, height)
            level = tiles.of_row(Statistics, STATISTICS, row, 4, height)
        if CENTRED:
            grad -= level
        grad = (grad - normed * along) * inverse
        if GradSum is not None:
            grad += grad_sum.to(tl.float32)
        tiles.store(GradX, width, row, column, grad, real)
    if WeightSums is not None:
        tiles.store(
            WeightSums, width, part, column, tl.sum(weight_sums, 0)[None, :], column < width
        )
    if BiasSums is not None:
        tiles.store(BiasSums, width, part, column, tl.sum(bias_sums, 0)[None, :], column < width)
