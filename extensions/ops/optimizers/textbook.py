"""The optimizers' independent formulas."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.checking.case import Arguments
from kernel_loader.extensions.ops.optimizers.checks import DEVICE_SETTINGS, as_list


def _with_plain_settings(options: Arguments) -> Arguments:
    """Of one parameter: the settings on the device, folded into the others."""
    plain = {name: value for name, value in options.items() if name not in DEVICE_SETTINGS}
    if "device_steps" in options:
        plain["step"] += int(options["device_steps"])
    plain["lr"] *= float(options.get("device_lr", 1))
    plain["grad_scale"] = plain.get("grad_scale", 1.0) * float(options.get("device_grad_scale", 1))
    return plain


def for_each_parameter(step: Callable[..., None]) -> Callable[..., None]:
    """Makes a textbook that is written for one parameter take lists as well."""

    @functools.wraps(step)
    def textbook(*args: Any, **options: Any) -> None:
        if options.get("found_inf"):
            return
        if args or isinstance(options["params"], Tensor):
            step(*args, **_with_plain_settings(options))
            return
        lists = {k: v for k, v in options.items() if isinstance(v, list) and k != "betas"}
        for tensors in zip(*lists.values(), strict=True):
            step(**_with_plain_settings(options | dict(zip(lists, tensors, strict=True))))

    return textbook


def weights_and_slopes(params: Tensor, grads: Tensor, options: Arguments) -> tuple[Tensor, Tensor]:
    """Where a textbook starts. It takes single tensors, and masters that are up to date."""
    weights = options.get("masters", params)
    slopes = grads.to(weights.dtype) / options.get("grad_scale", 1.0)
    return weights, -slopes if options.get("maximize") else slopes


def store_weights(weights: Tensor, params: Tensor, options: Arguments) -> None:
    params.copy_(weights)
    if "masters" in options:
        options["masters"].copy_(weights)


@for_each_parameter
def textbook_adam(
    params: Tensor,
    grads: Tensor,
    exp_avgs: Tensor,
    exp_avg_sqs: Tensor,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    **options: Any,
) -> None:
    weights, grads = weights_and_slopes(params, grads, options)
    decay, peaks = options.get("weight_decay", 0.0), options.get("max_exp_avg_sqs")
    if options.get("decoupled_weight_decay"):
        weights = weights * (1 - lr * decay)
    else:
        grads = grads + decay * weights
    exp_avgs.copy_(betas[0] * exp_avgs + (1 - betas[0]) * grads)
    exp_avg_sqs.copy_(betas[1] * exp_avg_sqs + (1 - betas[1]) * grads**2)
    squares = exp_avg_sqs if peaks is None else peaks.copy_(peaks.maximum(exp_avg_sqs))
    mean, square = exp_avgs / (1 - betas[0] ** step), squares / (1 - betas[1] ** step)
    store_weights(weights - lr * mean / (square.sqrt() + eps), params, options)


@for_each_parameter
def textbook_sgd(params: Tensor, grads: Tensor, lr: float, **options: Any) -> None:
    weights, grads = weights_and_slopes(params, grads, options)
    grads = grads + options.get("weight_decay", 0.0) * weights
    if momentum := options.get("momentum"):
        velocity = options["momentum_buffers"]
        velocity.copy_(momentum * velocity + (1 - options.get("dampening", 0.0)) * grads)
        grads = grads + momentum * velocity if options.get("nesterov") else velocity
    store_weights(weights - lr * grads, params, options)


@for_each_parameter
def textbook_lamb(
    params: Tensor, grads: Tensor, exp_avgs: Tensor, exp_avg_sqs: Tensor, **options: Any
) -> None:
    weights, grads = weights_and_slopes(params, grads, options)
    beta1, beta2 = options["betas"]
    mean = exp_avgs.copy_(beta1 * exp_avgs + (1 - beta1) * grads)
    square = exp_avg_sqs.copy_(beta2 * exp_avg_sqs + (1 - beta2) * grads**2)
    if options.get("bias_correction", True):
        mean, square = (
            mean / (1 - beta1 ** options["step"]),
            square / (1 - beta2 ** options["step"]),
        )
    move = mean / (square.sqrt() + options["eps"]) + options.get("weight_decay", 0.0) * weights
    size, length = (float(tensor.double().norm()) for tensor in (weights, move))
    trust = size / length if size and length else 1.0
    store_weights(weights - options["lr"] * trust * move, params, options)


def textbook_grad_norm(grads: Tensor | list[Tensor], norm_type: float = 2.0) -> Tensor:
    joined = torch.cat([grad.flatten() for grad in as_list("grads", grads)])
    wide = joined.to(torch.promote_types(joined.dtype, torch.float32))
    return (wide.abs() ** norm_type).sum() ** (1 / norm_type)
