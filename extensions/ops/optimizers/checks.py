"""Checks of the ops that take lists of tensors: one list for each role, one entry a parameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import (
    FLOAT_DTYPES,
    check_dtype,
    dtype_name,
    finite_number,
    flag,
    whole_number,
)

HALF_DTYPES = (torch.bfloat16, torch.float16)
DEVICE_SETTINGS = ("device_steps", "device_lr", "device_grad_scale", "found_inf")
_FLAGS = (
    "amsgrad",
    "bias_correction",
    "decoupled_weight_decay",
    "maximize",
    "master_weights",
    "nesterov",
)
# A schedule that ends at zero may round to just below it.
_SIGNED = ("lr", "weight_decay", "momentum", "dampening")


def as_list(name: str, tensors: Any) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name} must be a tensor or a list of them, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{name} is empty; it needs at least one tensor")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    return list(tensors)


def checked_setting(name: str, value: Any) -> Any:
    """A hyperparameter as a plain Python value."""
    if name in _FLAGS:
        return flag(name, value)
    if name == "betas":
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            raise TypeError(f"betas must be a pair of numbers, not {value!r}")
        first, second = finite_number("betas", value[0]), finite_number("betas", value[1])
        if not (0 <= first < 1 and 0 <= second < 1):
            raise ValueError(f"betas is {(first, second)}; each must be at least 0 and below 1")
        return first, second
    if name == "step":
        if whole_number(name, value) < 1:
            raise ValueError(f"step is {value}; the first step is 1")
        return value
    if type(value) is not float and isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    number = finite_number(name, value)
    if (number < 0 and name not in _SIGNED) or (name == "grad_scale" and number == 0):
        least = "above 0" if name == "grad_scale" else "at least 0"
        raise ValueError(f"{name} is {number}; it must be {least}")
    return number


def _checked_norm_type(name: str, value: Any) -> float:
    number = math.inf if value in (math.inf, "inf") else finite_number(name, value)
    if number <= 0:
        raise ValueError(f"{name} is {number}; it must be above 0")
    return number


Tensors = Annotated[list[Tensor], as_list]  # a caller may give one tensor in place of a list
Setting = Annotated[float, checked_setting]
Betas = Annotated[tuple[float, float], checked_setting]
Step = Annotated[int, checked_setting]
NormType = Annotated[float, _checked_norm_type]


def check_nesterov(nesterov: bool, momentum: float, dampening: float) -> None:
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")


def shapes_of(tensors: Sequence[Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


def dtypes_in(tensors: Sequence[Tensor]) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors}


def check_one_dtype(name: str, tensors: list[Tensor]) -> None:
    check_dtype(name, tensors[0], FLOAT_DTYPES)
    dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype is not dtype:
            mix = f"{dtype_name(tensors[0])} and {dtype_name(tensor)}"
            raise TypeError(f"{name} mixes {mix}; it must have one dtype")


def check_roles(arguments: Mapping[str, Any]) -> None:
    """Of a step's lists, all but params, grads and masters are the optimizer's state."""
    params = arguments["params"]
    shapes = shapes_of(params)
    for name, tensors in arguments.items():
        if isinstance(tensors, list) and name not in DEVICE_SETTINGS:
            check_one_dtype(name, tensors)
            _check_role(name, tensors, params[0].dtype, shapes)


def check_device_settings(params: list[Tensor], settings: Mapping[str, Any]) -> None:
    """Each is one number, and `device_steps` has one for each parameter."""
    for name, value in settings.items():
        tensors = value if isinstance(value, list) else [value]
        if name == "device_steps" and len(tensors) != len(params):
            raise ValueError(f"{name} has {len(tensors)} tensors, but params has {len(params)}")
        is_exact = name == "device_lr" and params[0].dtype == torch.float64
        dtype = torch.float64 if is_exact else torch.float32
        for tensor in tensors:
            if tensor.dtype is not dtype:
                check_dtype(name, tensor, (dtype,))
            if tensor.dim():
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must have shape ()")


def device_settings_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are given. A traced launch has an empty list for one that is not."""
    given = {name: arguments.get(name) for name in DEVICE_SETTINGS}
    return {name: value for name, value in given.items() if isinstance(value, Tensor) or value}


def dtypes_of_role(name: str, params_dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    if name == "masters":
        return (torch.float32,)
    if name == "grads" and params_dtype == torch.float32:
        return (params_dtype, *HALF_DTYPES)
    return (params_dtype, torch.float32) if params_dtype in HALF_DTYPES else (params_dtype,)


def _check_role(
    name: str, tensors: list[Tensor], dtype: torch.dtype, shapes: list[torch.Size]
) -> None:
    if name == "masters" and dtype not in HALF_DTYPES:
        raise TypeError("masters is only for bfloat16 and float16 params")
    check_dtype(name, tensors[0], dtypes_of_role(name, dtype))
    if len(tensors) != len(shapes):
        raise ValueError(f"{name} has {len(tensors)} tensors, but params has {len(shapes)}")
    for position, tensor in enumerate(tensors):
        if tensor.shape != shapes[position]:
            raise ValueError(
                f"{name}[{position}] has shape {tuple(tensor.shape)}, "
                f"but its parameter has shape {tuple(shapes[position])}"
            )
