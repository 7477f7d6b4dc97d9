"""`gelu_and_mul` beside torch's activation and product."""

import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.gated.samples import benchmark_case
from kernel_loader.extensions.rowwise.samples import benchmarks


def _torch(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(gate, approximate=approximate) * up


BENCHMARKS = (
    *benchmarks("gelu_and_mul", benchmark_case(), _torch, copies=1.5),
    benchmarks("gelu_and_mul", benchmark_case("_tanh", approximate="tanh"), _torch, copies=1.5)[0],
)
