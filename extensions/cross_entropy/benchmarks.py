"""The benchmark rows of `cross_entropy`."""

from dataclasses import replace

import torch
from torch import Tensor

from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.cross_entropy.cases import loss
from kernel_loader.extensions.rivals import eager_and_compiled


def _torch(logits: Tensor, target: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, target).float()


_CASE = replace(loss("512x49152", (512,), 49152), dtypes=("float32", "bfloat16"))
_RIVALS = eager_and_compiled(_torch)

BENCHMARKS = (
    Benchmark(_CASE, _RIVALS, "cross_entropy", elements_read=512 * 49152),
    Benchmark(replace(_CASE, name=f"{_CASE}_backward"), _RIVALS, "cross_entropy", backward=True),
)
