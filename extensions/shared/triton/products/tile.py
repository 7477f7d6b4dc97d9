# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""One program's part of a product: its sums, the steps after them, and their store."""

import triton
import triton.language as tl

from kernel_loader.extensions.shared.triton.functions import fraction_and_slope
from kernel_loader.extensions.shared.triton.products.few_rows import few_rows
from kernel_loader.extensions.shared.triton.products.one_row import one_row


@triton.jit
def multiply_tile(
    X, tokens, Gain, eps, W, Up, Bias, UpBias, has_bias, Residual, Out, tile, outputs,
    LAYOUT: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """X, Residual and Out are contiguous, and start at the first of the program's `tokens`.

    With `Up` it is gated. With `eps`, which needs ROWS of 1, x is divided by its RMS.
    """
    COUNT: tl.constexpr = TILE if Up is None else TILE // 2
    first = tile * COUNT
    start, last = first.to(tl.int64) * LAYOUT.stride, outputs - 1 - first
    if Up is not None:
        Up += start
    if ROWS == 1:
        y = one_row(X, Gain, W + start, Up, last, LAYOUT, TILE, STEP)
    else:
        y = few_rows(X, tokens, W + start, Up, last, LAYOUT, ROWS, TILE, STEP, PARTS)
    if eps is not None:
        y *= tl.rsqrt(mean_square(X, 0.0, LAYOUT.inputs, STEP * 16) + eps)

    own, columns = tl.arange(0, ROWS)[:, None], first + tl.arange(0, COUNT)[None, :]
    is_biased = (columns < outputs) & has_bias
    if Up is None:
        out = activated(_biased(y, Bias, columns, is_biased), ACTIVATION)
    else:
        gate, up = y.reshape(ROWS, COUNT, 2).split()
        out = activated(_biased(gate, Bias, columns, is_biased), ACTIVATION)
        out *= _biased(up, UpBias, columns, is_biased)
    places, real = own.to(tl.int64) * outputs + columns, (own < tokens) & (columns < outputs)
    if Residual is not None:
        out += tl.load(Residual + places, real, 0).to(tl.float32)
    tl.store(Out + places, out.to(Out.dtype.element_ty), real)


@triton.jit
def mean_square(X, mean, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    squares = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, INPUTS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        real = (columns < INPUTS) | (INPUTS % BLOCK == 0)
        x = tl.where(real, tl.load(X + columns, real, 0).to(tl.float32) - mean, 0.0)
        squares += x * x
    return tl.sum(squares, 0) / INPUTS


@triton.jit
def _biased(y, Bias, columns, real):
    if Bias is not None:
        y += tl.load(Bias + columns, real, 0).to(tl.float32)
    return y


@triton.jit
def activated(y, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION is not None:
        y *= fraction_and_slope(y, "tanh" if ACTIVATION == "gelu_tanh" else ACTIVATION)[0]
    return y
