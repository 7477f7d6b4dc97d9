"""`scaled_masked_softmax` beside torch's scale, mask and softmax."""

import math

from torch import Tensor

from kernel_loader.extensions.rowwise.samples import SIDE, SQUARE, benchmarks
from kernel_loader.extensions.scaled_masked_softmax.cases import softmax_case


def _torch(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (x * scale).masked_fill(~mask, -math.inf).softmax(-1)


_CASE = softmax_case(SQUARE, (SIDE, SIDE), lambda draw: draw.bools(1, SIDE), scale=0.125)
BENCHMARKS = benchmarks("scaled_masked_softmax", _CASE, _torch)
