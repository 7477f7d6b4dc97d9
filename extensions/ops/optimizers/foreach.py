"""The updates on torch's multi-tensor operators, which every device has.

A rate or a count may be a tensor, and is never read on the host.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.ops.optimizers import widened


def adam(
    weights: list[Tensor],
    slopes: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    peaks: list[Tensor] | None = None,
    *,
    step: float,
    lr: float | Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    counts: list[Tensor] | None = None,
) -> None:
    if weight_decay and decoupled:
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
    elif weight_decay:
        slopes = list(torch._foreach_add(slopes, weights, alpha=weight_decay))
    widened.update_moments(slopes, means, squares, betas)
    if peaks is not None:
        torch._foreach_maximum_(peaks, squares)
    first, second = _corrections(step, counts, betas, weights[0].dtype)
    roots, rate = widened.denominators(peaks or squares, second, eps), -lr / first
    if isinstance(rate, Tensor):
        moves = torch._foreach_div(means, roots)
        torch._foreach_mul_(moves, rate.unbind() if counts else rate)
        torch._foreach_add_(weights, moves)
    else:
        torch._foreach_addcdiv_(weights, means, roots, rate)


def sgd(
    weights: list[Tensor],
    slopes: list[Tensor],
    buffers: list[Tensor] | None = None,
    *,
    lr: float | Tensor,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
) -> None:
    if weight_decay:
        slopes = list(torch._foreach_add(slopes, weights, alpha=weight_decay))
    if buffers is not None:
        torch._foreach_mul_(buffers, momentum)
        torch._foreach_add_(buffers, slopes, alpha=1 - dampening)
        slopes = list(torch._foreach_add(slopes, buffers, alpha=momentum)) if nesterov else buffers
    if isinstance(lr, Tensor):
        torch._foreach_add_(weights, torch._foreach_mul(slopes, -lr))
    else:
        torch._foreach_add_(weights, slopes, alpha=-lr)


def lamb(
    weights: list[Tensor],
    *others: list[Tensor],
    adam: Callable[..., None] = adam,
    lr: float | Tensor,
    weight_decay: float,
    **settings: Any,
) -> None:
    # Adam's step at a rate of -1 adds its direction to what it is given.
    moves = list(torch._foreach_mul(weights, weight_decay))
    adam(moves, *others, lr=-1.0, weight_decay=0.0, decoupled=False, **settings)
    if weights[0].is_cpu or not widened.are_plain(weights):
        # On a CPU, torch's norms lose digits on large tensors. Its sum does not.
        norms = [[tensor.square().sum().sqrt() for tensor in each] for each in (weights, moves)]
        rates = [_trusted(lr, size, length) for size, length in zip(*norms, strict=True)]
    else:
        sizes, lengths = torch.stack(torch._foreach_norm([*weights, *moves])).chunk(2)
        rates = list(_trusted(lr, sizes, lengths).unbind())
    if (found_inf := settings.get("found_inf")) is not None:
        rates = list(torch.stack(rates).masked_fill_(found_inf != 0, 0).unbind())
    for weight, move, rate in zip(weights, moves, rates, strict=True):
        weight.addcmul_(move, rate, value=-1)


def _trusted(lr: float | Tensor, size: Tensor, length: Tensor) -> Tensor:
    return lr * torch.where((size == 0) | (length == 0), 1.0, size / length)


def _corrections(
    step: float, counts: list[Tensor] | None, betas: tuple[float, float], dtype: torch.dtype
) -> list[float] | list[Tensor]:
    if not counts:
        return widened.corrections(step, betas)
    steps = torch.stack(counts).to(dtype) + step
    # Subtracting a power from 1 would cancel, in the first steps.
    return [-torch.expm1(steps * (math.log(beta) if beta else -math.inf)) for beta in betas]
