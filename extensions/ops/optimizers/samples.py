"""The optimizers' sample calls."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Case, Draw
from kernel_loader.extensions.ops.optimizers import (
    ADAM_STEP,
    GRAD_NORM,
    LAMB_STEP,
    SGD_STEP,
    benchmarks,
    textbook,
)
from kernel_loader.extensions.ops.optimizers.cases import (
    MANY_SHAPES,
    SEVERAL_SHAPES,
    common_cases,
    list_case,
    probe_case,
    step_case,
)

_MOMENTS = ("exp_avgs", "exp_avg_sqs")
_AMSGRAD = (*_MOMENTS, "max_exp_avg_sqs")
_BUFFERS = ("momentum_buffers",)
_ADAM: dict[str, Any] = dict(step=3, lr=0.5, betas=(0.8, 0.9), eps=1e-2)
_LAMB: dict[str, Any] = dict(step=2, lr=0.5, betas=(0.7, 0.9), eps=1e-2)
_NO_EPS: dict[str, Any] = _LAMB | dict(eps=0.0)


def _zero_params(role: str, tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if role == "params" else tensor


def _several(draw: Draw) -> list[Tensor]:
    """Of like size, so that leaving any one out moves the norm by far more than rounding."""
    return [draw(*shape).sign() + draw(*shape, std=0.2) for shape in SEVERAL_SHAPES]


def _adam_probe(call: Call) -> Case:
    states = _AMSGRAD if "max_exp_avg_sqs" in call.options else _MOMENTS
    return probe_case(call, states, **_ADAM)


def _sgd_probe(call: Call) -> Case:
    if "momentum" in call.options:
        return probe_case(call, _BUFFERS, lr=0.5, momentum=0.7)
    return probe_case(call, (), lr=0.5)


def _lamb_probe(call: Call) -> Case:
    return probe_case(call, _MOMENTS, **_LAMB)


def _grad_norm_probe(call: Call) -> Case:
    options = {"norm_type": 3.0} if "norm_type" in call.options else {}
    return Case("probe", lambda draw: dict(grads=_several(draw), **options))


ADAM_STEP.samples(
    (
        *common_cases(_MOMENTS, **_ADAM),
        step_case("adamw", (37,), _MOMENTS, weight_decay=0.3, decoupled_weight_decay=True, **_ADAM),
        step_case("amsgrad", (37,), _AMSGRAD, **_ADAM),
        step_case("amsgrad_masters", (37,), _AMSGRAD, masters=True, **_ADAM),
        list_case("several_amsgrad", SEVERAL_SHAPES, _AMSGRAD, **_ADAM),
    ),
    formula=textbook.textbook_adam,
    probe=_adam_probe,
    benchmarks=benchmarks.adam_rows(),
)
SGD_STEP.samples(
    (
        *common_cases(_BUFFERS, lr=0.5, momentum=0.7, dampening=0.2),
        step_case("no_momentum", (37,), (), lr=0.5, weight_decay=0.3),
        step_case("nesterov", (37,), _BUFFERS, lr=0.5, momentum=0.7, nesterov=True),
        list_case("several_no_momentum", SEVERAL_SHAPES, (), lr=0.5),
    ),
    formula=textbook.textbook_sgd,
    probe=_sgd_probe,
    benchmarks=benchmarks.sgd_rows(),
)
LAMB_STEP.samples(
    (
        *common_cases(_MOMENTS, **_LAMB),
        step_case("uncorrected", (37,), _MOMENTS, bias_correction=False, weight_decay=1.0, **_LAMB),
        step_case("zero_weights", (37,), _MOMENTS, layout=_zero_params, **_NO_EPS),
    ),
    formula=textbook.textbook_lamb,
    probe=_lamb_probe,
    benchmarks=benchmarks.lamb_rows(),
)
GRAD_NORM.samples(
    (
        Case("plain", lambda draw: dict(grads=draw(67))),
        Case("two_pieces", lambda draw: dict(grads=draw(66001))),
        Case("gaps", lambda draw: dict(grads=draw(5, 8).t()[::2])),
        Case("empty", lambda draw: dict(grads=draw(0, 3))),
        Case("several", lambda draw: dict(grads=_several(draw))),
        Case("many", lambda draw: dict(grads=[draw(*shape) for shape in MANY_SHAPES])),
        Case("past_float16", lambda draw: dict(grads=draw(300, std=1e4)), extreme=True),
    ),
    formula=textbook.textbook_grad_norm,
    probe=_grad_norm_probe,
    benchmarks=benchmarks.grad_norm_rows(),
)
