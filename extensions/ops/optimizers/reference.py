"""The optimizers' ops in plain torch, with their signatures."""

from __future__ import annotations  # torch 2.6 cannot trace a nested function's `X | None`

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.ops.optimizers import (
    ADAM_STEP,
    GRAD_NORM,
    LAMB_STEP,
    SGD_STEP,
    foreach,
    fused,
    layouts,
    widened,
)
from kernel_loader.extensions.ops.optimizers.checks import Betas, NormType, Setting, Step, Tensors

Update = Callable[..., None]


@ADAM_STEP.reference
def adam_step(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    *,
    step: Step,
    lr: Setting,
    betas: Betas,
    eps: Setting,
    weight_decay: Setting = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    grad_scale: Setting = 1.0,
    max_exp_avg_sqs: Tensors | None = None,
    masters: Tensors | None = None,
    device_steps: Tensors | None = None,
    device_lr: Tensor | None = None,
    device_grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Takes one step of Adam or AdamW in place, counting from `step=1`.

    A plural argument is a tensor, or a list of tensors of one dtype on one device. `masters` are
    float32 copies of half parameters. The gradients are divided by `grad_scale`.

    Four keywords take float32 scalars that are read on the device, so a captured call follows them.
    `device_lr` multiplies `lr`, and `device_grad_scale` multiplies `grad_scale`. A nonzero
    `found_inf` skips the step. `device_steps` has a count for each parameter, which is added to
    `step`.
    """
    states = (exp_avgs, exp_avg_sqs, max_exp_avg_sqs)
    on_device = (device_steps, device_lr, device_grad_scale, found_inf)
    job = _Job(params, grads, states, masters, lr, maximize, grad_scale, *on_device)
    settings = dict(step=step, betas=betas, eps=eps, weight_decay=weight_decay)
    settings["decoupled"] = decoupled_weight_decay
    if _has_fused(job, fused.ADAM):
        _run_fused(job, fused.adam, settings, widens=not fused.takes_dtype(fused.ADAM, params[0]))
    else:  # squared gradients underflow in float16
        _run_foreach(job, foreach.adam, settings, widens=params[0].dtype == torch.float16)


@SGD_STEP.reference
def sgd_step(
    params: Tensors,
    grads: Tensors,
    *,
    lr: Setting,
    momentum: Setting = 0.0,
    dampening: Setting = 0.0,
    weight_decay: Setting = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    grad_scale: Setting = 1.0,
    momentum_buffers: Tensors | None = None,
    masters: Tensors | None = None,
    device_lr: Tensor | None = None,
    device_grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Takes one step of torch's SGD in place. The shared arguments are those of `adam_step`."""
    on_device = (None, device_lr, device_grad_scale, found_inf)
    job = _Job(params, grads, (momentum_buffers,), masters, lr, maximize, grad_scale, *on_device)
    settings = dict(
        momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov
    )
    takes_dtype = fused.takes_dtype(fused.SGD, params[0])
    # Widening for the fused kernel would move more bytes than the few passes that it spares.
    is_worth_it = takes_dtype or not _needs_no_copies(job) or found_inf is not None
    if is_worth_it and _has_fused(job, fused.SGD) and momentum >= 0:
        _run_fused(job, fused.sgd, settings, widens=not takes_dtype)
    else:
        _run_foreach(job, foreach.sgd, settings, widens=False)


@LAMB_STEP.reference
def lamb_step(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    *,
    step: Step,
    lr: Setting,
    betas: Betas,
    eps: Setting,
    bias_correction: bool = True,
    weight_decay: Setting = 0.0,
    maximize: bool = False,
    grad_scale: Setting = 1.0,
    masters: Tensors | None = None,
    device_steps: Tensors | None = None,
    device_lr: Tensor | None = None,
    device_grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Takes one step of LAMB in place. The shared arguments are those of `adam_step`.

    A tensor's move is Adam's plus `weight_decay * weight`. It is scaled to `lr` times the norm of
    the weights, or by `lr` alone if either norm is zero. Gradients are not clipped.
    """
    on_device = (device_steps, device_lr, device_grad_scale, found_inf)
    job = _Job(
        params, grads, (exp_avgs, exp_avg_sqs), masters, lr, maximize, grad_scale, *on_device
    )
    settings: dict[str, Any] = dict(betas=betas, eps=eps, weight_decay=weight_decay)
    settings["step"] = step if bias_correction else widened.UNBIASED
    if _has_fused(job, fused.ADAM):
        _run_fused(job, foreach.lamb, settings | {"adam": fused.adam}, widens=True)
    else:
        _run_foreach(job, foreach.lamb, settings, widens=True)


@GRAD_NORM.reference
def grad_norm(grads: Tensors, *, norm_type: NormType = 2.0) -> Tensor:
    """The norm of a list of gradients. Only the reference serves a `norm_type` other than 2."""
    dtype = torch.promote_types(grads[0].dtype, torch.float32)
    filled = [grad for grad in grads if grad.numel()]  # the largest of nothing is an error
    if not filled:
        return grads[0].new_zeros((), dtype=dtype)
    # On the CPU, torch adds a float32 norm's terms one after another, and so loses digits.
    working = torch.float64 if grads[0].is_cpu else dtype
    with torch.no_grad():
        norms = torch._foreach_norm(filled, norm_type, working)
        total: Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    return total.to(dtype)


class _Job(NamedTuple):
    """The arguments that all steps have."""

    params: list[Tensor]
    grads: list[Tensor]
    states: Sequence[list[Tensor] | None]
    masters: list[Tensor] | None
    lr: float
    maximize: bool
    grad_scale: float
    device_steps: list[Tensor] | None
    device_lr: Tensor | None
    device_grad_scale: Tensor | None
    found_inf: Tensor | None


def _has_fused(job: _Job, operator: str) -> bool:
    lists = [job.params[:1]] if isinstance(job.params, layouts.Flat) else _lists_of(job)
    tensors = [tensor for each in lists for tensor in each]
    return fused.has_kernel(operator, tensors, _device_settings(job))


def _run_fused(job: _Job, update: Update, settings: dict[str, Any], *, widens: bool) -> None:
    """Unless it `widens`, the update takes half types too, and the whole list at once."""
    settings = settings | dict(lr=_rate(job), maximize=job.maximize, found_inf=job.found_inf)
    if widens or not _needs_no_copies(job):
        _run_in_batches(job._replace(maximize=False, found_inf=None), update, settings)
        return
    counts = {"counts": job.device_steps} if job.device_steps else {}
    with torch.no_grad():
        update(job.params, job.grads, *job.states, **settings, **counts)


def _run_foreach(job: _Job, update: Update, settings: dict[str, Any], *, widens: bool) -> None:
    """Unless it `widens`, a step that torch's optimizers could take runs in their precision."""
    keeps_dtype = not widens and _needs_no_copies(job) and not _device_settings(job)
    dtype = job.params[0].dtype if keeps_dtype else None
    _run_in_batches(job, update, settings | {"lr": _rate(job)}, dtype)


def _run_in_batches(
    job: _Job, update: Update, settings: dict[str, Any], dtype: torch.dtype | None = None
) -> None:
    factor: float | Tensor = widened.grad_factor(job.maximize, job.grad_scale)
    if job.device_grad_scale is not None:
        wide = torch.promote_types(job.params[0].dtype, torch.float32)
        factor = factor / job.device_grad_scale.detach().to(wide)
    widened.step_widened(
        lambda *lists, **counts: update(*lists, **settings, **counts),
        *(job.params, job.grads, job.states, job.masters, factor),
        dtype=dtype,
        counts=job.device_steps,
        found_inf=job.found_inf,
    )


def _needs_no_copies(job: _Job) -> bool:
    if job.masters is not None or job.device_grad_scale is not None or job.grad_scale != 1:
        return False
    return all([each[0].dtype == job.params[0].dtype for each in _lists_of(job)])


def _lists_of(job: _Job) -> list[list[Tensor]]:
    return [each for each in (job.params, job.grads, *job.states) if each]


def _device_settings(job: _Job) -> list[Tensor]:
    given = (job.device_steps[0] if job.device_steps else None, job.device_lr, job.found_inf)
    return [tensor for tensor in given if tensor is not None]


def _rate(job: _Job) -> float | Tensor:
    return job.lr if job.device_lr is None else job.lr * job.device_lr.detach()
