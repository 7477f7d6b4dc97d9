"""`lamb_step` through our CPU kernel."""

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
_SCALARS = ("grad_factor", "lr", "weight_decay", *MOMENT_SCALARS)
_step = define_step(LIBRARY, "lamb_step", ("exp_avgs", "exp_avg_sqs"), _SCALARS)


def lamb_step(
    params: list[Tensor],
    grads: list[Tensor],
    *moments: list[Tensor],
    masters: list[Tensor] | None = None,
    lr: float,
    weight_decay: float = 0.0,
    maximize: bool = False,
    grad_scale: float = 1.0,
    **moment_settings: Any,
) -> None:
    scalars = (lr, weight_decay, *moment_scalars(**moment_settings))
    _step(params, grads, masters, *moments, grad_factor(maximize, grad_scale), *scalars)
