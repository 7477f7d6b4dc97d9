"""The benchmark row of `linear_cross_entropy`; benchmarks/loss_memory.py measures its memory."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.linear_cross_entropy.cases import head
from kernel_loader.extensions.rivals import eager_only

TOKENS, WIDTH, CLASSES = 4096, 576, 49152


def unfused(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight, bias).float(), target)


_CASE = head(f"{TOKENS}x{WIDTH}x{CLASSES}_backward", (TOKENS,), WIDTH, CLASSES, ignored=0.0)

BENCHMARKS = (
    Benchmark(
        replace(_CASE, dtypes=("float32",)),
        eager_only(unfused),
        "linear_cross_entropy",
        backward=True,
        flops=6 * TOKENS * WIDTH * CLASSES,
    ),
)
