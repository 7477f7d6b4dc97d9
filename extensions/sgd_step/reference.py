"""`sgd_step` in plain torch."""

from __future__ import annotations  # torch 2.6 cannot trace a nested function's `X | None`

import torch
from torch import Tensor

from kernel_loader.extensions.optimizer_step.widened import grad_factor, step_widened


def sgd_step(
    params: list[Tensor],
    grads: list[Tensor],
    *,
    lr: float,
    momentum_buffers: list[Tensor] | None = None,
    masters: list[Tensor] | None = None,
    maximize: bool = False,
    grad_scale: float = 1.0,
    **settings: float,
) -> None:
    def update(
        weights: list[Tensor], slopes: list[Tensor], buffers: list[Tensor] | None = None
    ) -> None:
        if "weight_decay" in settings:
            slopes = list(torch._foreach_add(slopes, weights, alpha=settings["weight_decay"]))
        if buffers is not None:
            torch._foreach_mul_(buffers, settings["momentum"])
            torch._foreach_add_(buffers, slopes, alpha=1 - settings.get("dampening", 0.0))
            if settings.get("nesterov"):
                slopes = list(torch._foreach_add(slopes, buffers, alpha=settings["momentum"]))
            else:
                slopes = buffers
        torch._foreach_add_(weights, slopes, alpha=-lr)

    factor = grad_factor(maximize, grad_scale)
    step_widened(update, params, grads, [momentum_buffers], masters, factor)
