"""Autocast by a tensor's own device type, including types that have no autocast."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.torch_private import constant_result

Casts = dict[str, torch.dtype]  # by argument


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast lowers to on this device type, or None while it is off."""
    if device_type != "cpu" and not _has_autocast(device_type):
        return None
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def lowered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast as autocast does, which leaves float64 and non-floating tensors alone."""
    if not tensor.is_floating_point() or tensor.dtype in (dtype, torch.float64):
        return tensor
    return tensor.to(dtype)


def would_change(value: Any, dtype: torch.dtype) -> bool:
    return any([t.is_floating_point() and t.dtype != dtype for t in tensors_in(value)])


def cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return [cast(item, dtype) for item in value]
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def lower(autocast_dtype: torch.dtype, **arguments: Any) -> Casts:
    """As for a matrix product. Like torch's autocast, it leaves float64 alone."""
    return {
        name: autocast_dtype
        for name, value in arguments.items()
        if not any([tensor.dtype == torch.float64 for tensor in tensors_in(value)])
    }


def promote(**arguments: Any) -> Casts:
    """To the dtype of their sum."""
    dtypes = [tensor.dtype for tensor in tensors_in(arguments) if tensor.is_floating_point()]
    if not dtypes:
        return {}
    widest = functools.reduce(torch.promote_types, dtypes)
    return {name: widest for name, value in arguments.items() if tensors_in(value)}


def _to_float32(autocast_dtype: torch.dtype, **arguments: Any) -> Casts:
    return lower(torch.float32, **arguments)


def _leave() -> Casts:
    return {}


RULES: dict[str | None, Callable[..., Casts]] = {
    "lower": lower,
    "promote": promote,
    "float32": _to_float32,
    None: _leave,
}


def without_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    """For arithmetic that must stay in the dtype it is written in."""
    if autocast_dtype(device_type) is None:
        return contextlib.nullcontext()
    return torch.autocast(device_type, enabled=False)


@constant_result
def _has_autocast(device_type: str) -> bool:
    return bool(torch.amp.autocast_mode.is_autocast_available(device_type))
