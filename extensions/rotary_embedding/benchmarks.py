"""`rotary_embedding` beside the formula as models write it."""

import torch
from torch import Tensor

from kernel_loader.extensions.rotary_embedding.cases import rotary_case
from kernel_loader.extensions.rowwise.samples import SIDE, SQUARE, benchmarks


def _torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


_CASE = rotary_case(SQUARE, (1, SIDE, SIDE // 128, 128), (SIDE, 64))
BENCHMARKS = benchmarks("rotary_embedding", _CASE, _torch)
