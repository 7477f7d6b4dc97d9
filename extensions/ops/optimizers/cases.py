"""What the optimizer steps' cases share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Arguments, Case, Draw
from kernel_loader.extensions.ops.optimizers.checks import DEVICE_SETTINGS

Layout = Callable[[str, Tensor], Tensor]
SEVERAL_SHAPES = ((4, 5), (19,), (3, 2, 3))
# Longer than the 110 tensors that one launch of torch's multi-tensor kernels holds.
MANY_SHAPES = ((17,), (2, 9), (0,), (16,)) * 38
_SAMPLE_SETTINGS = dict(
    weight_decay=0.5,
    decoupled_weight_decay=True,
    dampening=0.3,
    nesterov=True,
    bias_correction=False,
    maximize=True,
    grad_scale=4.0,
)


def step_case(
    name: str,
    shape: tuple[int, ...],
    states: Sequence[str],
    masters: bool = False,
    layout: Layout = lambda role, tensor: tensor,
    **settings: Any,
) -> Case:
    def make(draw: Draw) -> Arguments:
        dtype = torch.float32 if masters else draw.dtype
        weights = draw(*shape, dtype=dtype)
        tensors = dict(params=weights.to(draw.dtype), grads=draw(*shape))
        for role in states:
            values = draw(*shape, dtype=dtype)
            tensors[role] = values.abs() + 0.1 if role.endswith("_sqs") else values
        if masters:
            tensors["masters"] = weights
        return {role: layout(role, tensor) for role, tensor in tensors.items()} | settings

    if masters:
        return Case(name, make, dtypes=("bfloat16", "float16"))
    return Case(name, make)


def list_case(
    name: str,
    shapes: Sequence[tuple[int, ...]],
    states: Sequence[str],
    masters: bool = False,
    **settings: Any,
) -> Case:
    """As `step_case`, with a list of tensors in each role."""
    singles = [step_case(name, shape, states, masters) for shape in shapes]

    def make(draw: Draw) -> Arguments:
        drawn = [single.make(draw) for single in singles]
        return {role: [tensors[role] for tensors in drawn] for role in drawn[0]} | settings

    return Case(name, make, dtypes=singles[0].dtypes)


def with_device_settings(case: Case, names: Sequence[str], found_inf: float = 0.0) -> Case:
    """For a case of lists. Each parameter has taken another number of steps."""

    def make(draw: Draw) -> Arguments:
        arguments = case.make(draw)
        first = arguments["params"][0]
        wide = torch.promote_types(first.dtype, torch.float32)
        counts = range(len(arguments["params"]))
        given = dict(
            device_steps=[first.new_full((), 3 * count, dtype=torch.float32) for count in counts],
            device_lr=first.new_full((), 0.375, dtype=wide),
            device_grad_scale=first.new_full((), 0.25, dtype=torch.float32),
            found_inf=first.new_full((), found_inf, dtype=torch.float32),
        )
        if found_inf:
            arguments["grads"][0].fill_(torch.inf)
        return arguments | {name: given[name] for name in names}

    return dataclasses.replace(case, make=make)


def common_cases(states: Sequence[str], **settings: Any) -> tuple[Case, ...]:
    def transposed_params(role: str, tensor: Tensor) -> Tensor:
        return tensor.t().contiguous().t() if role == "params" else tensor

    def gaps(role: str, tensor: Tensor) -> Tensor:
        return tensor[:1, :4].expand(3, 4) if role == "grads" else tensor[:, ::2]

    def channels_last(role: str, tensor: Tensor) -> Tensor:
        return tensor.contiguous(memory_format=torch.channels_last)

    def on_device(name: str, masters: bool = False, found_inf: float = 0.0) -> Case:
        case = list_case(name, SEVERAL_SHAPES, states, masters, weight_decay=0.1, **settings)
        names = [name for name in DEVICE_SETTINGS if name != "device_steps" or "step" in settings]
        return with_device_settings(case, names, found_inf)

    backwards: dict[str, Any] = settings | {"lr": -0.25}
    return (
        step_case("plain", (67,), states, **settings),
        step_case("two_pieces", (66001,), states, weight_decay=0.1, **settings),
        step_case("scaled_ascent", (), states, maximize=True, grad_scale=3.0, **settings),
        step_case("masters", (5, 9), states, masters=True, weight_decay=0.1, **settings),
        step_case("empty", (0, 3), states, **settings),
        step_case("transposed", (3, 4), states, layout=transposed_params, **settings),
        step_case("gaps", (3, 8), states, layout=gaps, **settings),
        step_case("channels_last", (2, 3, 2, 2), states, layout=channels_last, **settings),
        list_case("several", SEVERAL_SHAPES, states, weight_decay=0.1, **settings),
        list_case("several_masters", SEVERAL_SHAPES, states, masters=True, **settings),
        list_case("many", MANY_SHAPES, states, **settings),
        step_case("negative_rate", (37,), states, **backwards),
        on_device("device_settings"),
        on_device("device_settings_masters", masters=True),
        on_device("skipped", found_inf=2.0),
    )


def probe_case(call: Call, states: Sequence[str], **settings: Any) -> Case:
    settings |= {name: value for name, value in _SAMPLE_SETTINGS.items() if name in call.options}
    case = list_case("probe", SEVERAL_SHAPES, states, "masters" in call.options, **settings)
    return with_device_settings(case, [name for name in DEVICE_SETTINGS if name in call.options])
