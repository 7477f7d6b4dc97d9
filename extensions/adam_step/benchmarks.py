"""The benchmark rows of `adam_step`."""

import torch

from kernel_loader.extensions.adam_step.cases import STATES
from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.optimizer_step.samples import model_case, torch_optimizer

_NAMES = ("lr", "betas", "eps", "weight_decay")

BENCHMARKS = (
    Benchmark(
        model_case(
            "adamw_30M",
            STATES,
            step=1,
            lr=1e-3,
            betas=(0.9, 0.999),
            eps=1e-8,
            weight_decay=0.01,
            decoupled_weight_decay=True,
        ),
        {
            "fused": torch_optimizer(torch.optim.AdamW, *_NAMES, fused=True),
            "eager": torch_optimizer(torch.optim.AdamW, *_NAMES),
        },
        group="adam_step",
    ),
)
