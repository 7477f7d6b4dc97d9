"""`add_rms_norm` beside torch's addition and norm."""

import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.norms.samples import benchmark_case
from kernel_loader.extensions.rowwise.samples import benchmarks


def _torch(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, 1e-6), total


BENCHMARKS = benchmarks("add_rms_norm", benchmark_case("x", "residual", "weight"), _torch, copies=2)
