"""`adam_step` through our CPU kernel."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.optimizer_step.table import (
    MOMENT_SCALARS,
    define_step,
    moment_scalars,
)
from kernel_loader.extensions.optimizer_step.widened import grad_factor

LIBRARY = NativeLibrary()
_step = define_step(
    LIBRARY,
    "adam_step",
    ("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"),
    ("grad_factor", "lr", "coupled_decay", "decoupled_decay", *MOMENT_SCALARS),
)


def adam_step(
    params: list[Tensor],
    grads: list[Tensor],
    *moments: list[Tensor],
    lr: float,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    grad_scale: float = 1.0,
    max_exp_avg_sqs: list[Tensor] | None = None,
    masters: list[Tensor] | None = None,
    **moment_settings: Any,
) -> None:
    decays = (0.0, weight_decay) if decoupled_weight_decay else (weight_decay, 0.0)
    scalars = (grad_factor(maximize, grad_scale), lr, *decays, *moment_scalars(**moment_settings))
    _step(params, grads, masters, *moments, max_exp_avg_sqs, *scalars)
