# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Functions that Triton lacks, or has only in libraries that its interpreter cannot run."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    """Near 0 the quotient cancels, and a large softcap multiplies what it loses."""
    decay = tl.exp(-2.0 * tl.abs(x))
    far = (1.0 - decay) / (1.0 + decay)
    square = x * x
    series = 62.0 / 2835.0 - square * (1382.0 / 155925.0)
    series = 2.0 / 15.0 + square * (square * series - 17.0 / 315.0)
    near = x + x * square * (square * series - 1.0 / 3.0)
    return tl.where(square < 0.1, near, tl.where(x < 0, -far, far))


@triton.jit
def fraction_and_slope(x, KIND: tl.constexpr):
    """An activation is x times the fraction. KIND is "silu", "tanh", or else the exact GELU."""
    if KIND == "silu":
        fraction = tl.sigmoid(x)
        slope = fraction * (1.0 - fraction)
    elif KIND == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        square = tl.minimum(x * x, 1e4)  # long saturated; infinity would make the slope NaN
        fraction = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * square))
        slope = fraction * (1.0 - fraction) * (1.5957691216057308 + 0.21406444881780073 * square)
    else:
        fraction = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return fraction, slope
