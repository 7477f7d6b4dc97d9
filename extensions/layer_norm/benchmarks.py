"""`layer_norm` beside torch's own."""

import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.norms.samples import benchmark_case
from kernel_loader.extensions.rowwise.samples import benchmarks


def _torch(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


BENCHMARKS = benchmarks("layer_norm", benchmark_case("x", "weight", "bias"), _torch)
