"""`rms_norm` beside torch's own."""

import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.norms.samples import benchmark_case
from kernel_loader.extensions.rowwise.samples import benchmarks


def _torch(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


BENCHMARKS = benchmarks("rms_norm", benchmark_case("x", "weight"), _torch)
