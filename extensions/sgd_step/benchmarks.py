"""The benchmark rows of `sgd_step`."""

import torch

from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.optimizer_step.samples import model_case, torch_optimizer
from kernel_loader.extensions.sgd_step.cases import STATES

BENCHMARKS = (
    Benchmark(
        model_case("momentum_30M", STATES, lr=1e-3, momentum=0.9),
        {
            "eager": torch_optimizer(torch.optim.SGD, "lr", "momentum"),
            "fused": torch_optimizer(torch.optim.SGD, "lr", "momentum", fused=True),
        },
        group="sgd_step",
    ),
)
