# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators
"""Functions that Triton has only in vendors' libraries, which its interpreter cannot run."""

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
