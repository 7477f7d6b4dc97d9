"""The benchmark rows of `grad_norm`."""

import torch

from kernel_loader.extensions.case import Benchmark, Case
from kernel_loader.extensions.optimizer_step.samples import MODEL_SHAPES

BENCHMARKS = (
    Benchmark(
        Case(
            "30M",
            lambda draw: dict(grads=[draw(*shape) for shape in MODEL_SHAPES]),
            dtypes=("float32", "bfloat16"),
        ),
        {"eager": lambda grads: lambda: torch.nn.utils.get_total_norm(grads).float()},
        group="grad_norm",
    ),
)
