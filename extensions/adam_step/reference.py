"""`adam_step` in plain torch."""

from __future__ import annotations  # torch 2.6 cannot trace a nested function's `X | None`

import torch
from torch import Tensor

from kernel_loader.extensions.optimizer_step import widened
from kernel_loader.extensions.torch_op import is_plain_eager


def adam_step(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    grad_scale: float = 1.0,
    max_exp_avg_sqs: list[Tensor] | None = None,
    masters: list[Tensor] | None = None,
) -> None:
    lists = (params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs or [])
    with torch.no_grad():
        if masters is None and grad_scale == 1 and _suits_fused_op(lists):
            fused = torch._fused_adamw_ if decoupled_weight_decay else torch._fused_adam_
            steps = [params[0].new_full((), step, dtype=torch.float32)] * len(params)
            fused(
                *lists,
                steps,
                lr=lr,
                beta1=betas[0],
                beta2=betas[1],
                eps=eps,
                weight_decay=weight_decay,
                amsgrad=max_exp_avg_sqs is not None,
                maximize=maximize,
            )
            torch.autograd.graph.increment_version(params)  # which the fused op leaves out
            return

    def update(
        weights: list[Tensor],
        slopes: list[Tensor],
        means: list[Tensor],
        squares: list[Tensor],
        peaks: list[Tensor] | None = None,
    ) -> None:
        if weight_decay and decoupled_weight_decay:
            torch._foreach_mul_(weights, 1 - lr * weight_decay)
        elif weight_decay:
            slopes = list(torch._foreach_add(slopes, weights, alpha=weight_decay))
        widened.update_moments(slopes, means, squares, betas)
        if peaks is not None:
            torch._foreach_maximum_(peaks, squares)
        roots = widened.denominators(peaks or squares, 1 - betas[1] ** step, eps)
        torch._foreach_addcdiv_(weights, means, roots, -lr / (1 - betas[0] ** step))

    states = (exp_avgs, exp_avg_sqs, max_exp_avg_sqs)
    factor = widened.grad_factor(maximize, grad_scale)
    widened.step_widened(update, params, grads, states, masters, factor)


def _suits_fused_op(lists: tuple[list[Tensor], ...]) -> bool:
    """torch's fused Adam pairs elements by their place in memory, and takes one dtype."""
    tensors = [tensor for tensors in lists for tensor in tensors]
    first = tensors[0]
    if not (first.is_cuda or first.is_cpu) or not is_plain_eager(*tensors):
        return False
    return all(tensor.dtype == first.dtype and tensor.is_contiguous() for tensor in tensors)
