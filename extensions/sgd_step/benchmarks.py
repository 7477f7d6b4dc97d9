"""The benchmark rows of `sgd_step`."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.optimizer_step.samples import model_case, torch_optimizer
from kernel_loader.extensions.sgd_step.cases import STATES


def _fused(params: list[Tensor], **case: Any) -> Any:
    if params[0].is_cpu and params[0].dtype != torch.float32:
        raise NotImplementedError("torch's fused SGD leaves half-precision CPU tensors unchanged")
    return torch_optimizer(torch.optim.SGD, "lr", "momentum", fused=True)(params, **case)


BENCHMARKS = (
    Benchmark(
        model_case("momentum_30M", STATES, lr=1e-3, momentum=0.9),
        {
            "eager": torch_optimizer(torch.optim.SGD, "lr", "momentum"),
            "fused": _fused,
        },
        group="sgd_step",
    ),
)
