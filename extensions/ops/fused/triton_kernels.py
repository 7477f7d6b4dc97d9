# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The steps around a product, for calls in which they are not part of its launch."""

import triton
import triton.language as tl

from kernel_loader.extensions.shared.triton.products.tile import activated, mean_square
from kernel_loader.extensions.shared.triton.tiles import decoded


@triton.jit
def normalize(
    Out, X, Gain, Shift, eps, CENTERED: tl.constexpr, INPUTS: tl.constexpr, BLOCK: tl.constexpr
):
    """A program takes a row."""
    start, mean = tl.program_id(0).to(tl.int64) * INPUTS, 0.0
    if CENTERED:
        sums = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, INPUTS, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            sums += tl.load(X + start + columns, columns < INPUTS, 0).to(tl.float32)
        mean = tl.sum(sums, 0) / INPUTS
    factor = tl.rsqrt(mean_square(X + start, mean, INPUTS, BLOCK) + eps)
    for first in range(0, INPUTS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        real = columns < INPUTS
        y = (tl.load(X + start + columns, real, 0).to(tl.float32) - mean) * factor
        if Gain is not None:
            y *= tl.load(Gain + columns, real, 0).to(tl.float32)
        if Shift is not None:
            y += tl.load(Shift + columns, real, 0).to(tl.float32)
        tl.store(Out + start + columns, y.to(Out.dtype.element_ty), real)


@triton.jit
def finish(
    Out,
    Up,
    Residual,
    coded_count,
    ACTIVATION: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The steps after a product that cuBLAS has made, in place."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = places < decoded(coded_count, UNIT)
    y = activated(tl.load(Out + places, real, 0).to(tl.float32), ACTIVATION)
    if Up is not None:
        y *= tl.load(Up + places, real, 0).to(tl.float32)
    if Residual is not None:
        y += tl.load(Residual + places, real, 0).to(tl.float32)
    tl.store(Out + places, y.to(Out.dtype.element_ty), real)
