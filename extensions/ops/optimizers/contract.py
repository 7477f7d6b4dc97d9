"""The checks and launches of the optimizers' ops.

Features: device_settings (a step has one), and norm_type (it is not 2).

In a step's launch, `grad_factor` multiplies each gradient, and `step` is so large, if there is to
be no bias correction, that it has no effect. A list that the call lacks is None or empty.
"""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import dtype_name
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.ops.optimizers import ADAM_STEP, GRAD_NORM, LAMB_STEP, SGD_STEP
from kernel_loader.extensions.ops.optimizers import reference as reference  # declares the formulas
from kernel_loader.extensions.ops.optimizers.checks import (
    check_device_settings,
    check_nesterov,
    check_one_dtype,
    check_roles,
    device_settings_in,
)
from kernel_loader.extensions.ops.optimizers.widened import UNBIASED, grad_factor

_MOMENTS = ("exp_avgs", "exp_avg_sqs")
_STATES = (*_MOMENTS, "max_exp_avg_sqs", "momentum_buffers")


@ADAM_STEP.check
@LAMB_STEP.check
def _check_step(**arguments: Any) -> Facts:
    check_roles(arguments)
    on_device = device_settings_in(arguments)
    check_device_settings(arguments["params"], on_device)
    lists = [arguments.get(name) for name in ("grads", *_STATES)]
    dtypes = tuple([dtype_name(tensors[0]) for tensors in lists if tensors])
    return Facts(("device_settings",) if on_device else (), None, {"list_dtypes": dtypes})


@SGD_STEP.check
def _check_sgd(momentum: float, dampening: float, nesterov: bool, **others: Any) -> Facts:
    facts = _check_step(**others)
    if momentum != 0 if others["momentum_buffers"] is None else momentum == 0:
        raise ValueError("momentum_buffers must be given if momentum is not 0, and only then")
    check_nesterov(nesterov, momentum, dampening)
    return facts


@GRAD_NORM.check
def _check_norm(grads: list[Tensor], norm_type: float) -> Facts:
    check_one_dtype("grads", grads)
    return Facts(() if norm_type == 2 else ("norm_type",), size=None)


@ADAM_STEP.outputs(writes=("params", "masters", *_MOMENTS, "max_exp_avg_sqs"))
def _adam_launch(
    params: list[Tensor],
    grads: list[Tensor],
    masters: list[Tensor] | None,
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor] | None,
    grad_factor: float,
    lr: float,
    coupled_decay: float,
    decoupled_decay: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: float,
    device_steps: list[Tensor] | None,
    device_lr: Tensor | None,
    device_grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None: ...


@LAMB_STEP.outputs(writes=("params", "masters", *_MOMENTS))
def _lamb_launch(
    params: list[Tensor],
    grads: list[Tensor],
    masters: list[Tensor] | None,
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    grad_factor: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: float,
    device_steps: list[Tensor] | None,
    device_lr: Tensor | None,
    device_grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None: ...


@SGD_STEP.outputs(writes=("params", "masters", "momentum_buffers"))
def _sgd_launch(
    params: list[Tensor],
    grads: list[Tensor],
    masters: list[Tensor] | None,
    momentum_buffers: list[Tensor] | None,
    grad_factor: float,
    lr: float,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    device_lr: Tensor | None,
    device_grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None: ...


@GRAD_NORM.outputs("norm")
def _norm(grads: list[Tensor]) -> Tensor:
    return grads[0].new_empty((), dtype=torch.float32)


@ADAM_STEP.steps
def _adam_steps(
    kernels: Any, weight_decay: float, decoupled_weight_decay: bool, **others: Any
) -> None:
    coupled, decoupled = (0.0, weight_decay) if decoupled_weight_decay else (weight_decay, 0.0)
    _steps_with_moments(kernels, coupled_decay=coupled, decoupled_decay=decoupled, **others)


@LAMB_STEP.steps
def _steps_with_moments(
    kernels: Any, step: int, betas: tuple[float, float], bias_correction: bool = True, **others: Any
) -> None:
    number = step * 1.0 if bias_correction else UNBIASED  # float() would fix a symbolic step
    _steps(kernels, beta1=betas[0], beta2=betas[1], step=number, **others)


@SGD_STEP.steps
def _steps(kernels: Any, maximize: bool, grad_scale: float, **others: Any) -> None:
    kernels.forward(grad_factor=grad_factor(maximize, grad_scale), **others)
