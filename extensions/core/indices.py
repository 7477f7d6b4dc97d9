"""Checks of index tensors, whose values a contract cannot read."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.modes import can_read, exporting_onnx, is_unobserved
from kernel_loader.extensions.core.torch_private import (
    constant_result,
    dispatch_key_of,
    has_kernel_for_key,
    jit_tracing,
    without_jit_tracing,
)


class OutOfRange(ValueError, IndexError):
    """A bad argument, as for every op; and what torch raises for such a label."""


class Guarded(NamedTuple):
    indices: Tensor
    # Where a bad index was replaced by 0. The device may have no assertions, so the caller must
    # make the result show it.
    bad: Tensor | None = None


def guarded(name: str, indices: Tensor, count: int, unit: str, skip: int | None = None) -> Guarded:
    """`check_range` that waits for no accelerator, for indices that torch's indexing gets next.

    On a CPU and on CUDA that has a bounds check, but for a negative index in a compiled program.
    """
    if indices.is_cpu:
        check_range(name, indices, count, unit, skip)
    if (indices.is_cpu or indices.is_cuda) and not is_compiling():
        return Guarded(indices)
    bad = _outside(indices, count, skip)
    if has_assertions(indices.device.type):
        assert_later(~bad.any(), f"{name} holds an index that is out of range")
    return Guarded(indices.masked_fill(bad, 0), bad)


def check_range(name: str, indices: Tensor, count: int, unit: str, skip: int | None = None) -> None:
    """Raise unless each index is `skip` or names one of `count` things.

    Traced programs and CUDA are left to the bounds check of torch's own indexing, which needs no
    wait for the device.
    """
    if indices.is_cuda or indices.is_meta or not is_unobserved((indices,)):
        return
    outside = _outside(indices, count, skip)
    if outside.any():
        allowed = f"from 0 to {count - 1}" + ("" if skip is None else f", or {skip}")
        raise OutOfRange(
            f"{name} holds {int(indices[outside][0])}, which is out of range for {count} {unit}; "
            f"it must be {allowed}"
        ) from None


def check_values(holds: Tensor, message: str) -> None:
    """Raise unless it holds everywhere, in a traced program too."""
    if not can_read(holds):
        assert_later(holds.all(), message)
    elif not holds.all():
        raise ValueError(message)


def assert_later(holds: Tensor, message: str) -> None:
    """An assertion of one truth value, for the device or a traced program to make."""
    if is_compiling() or not jit_tracing():
        torch._assert_async(holds, message)
        return
    with without_jit_tracing():
        check_values(holds, message)
    if not exporting_onnx():  # which has no errors
        _scripted_assertion()(holds, message)


def _assertion(holds: Tensor, message: str) -> Tensor:
    if not bool(holds):
        raise ValueError(message)
    return holds


@functools.cache
def _scripted_assertion() -> Any:
    """torch.jit.trace drops an operator that has no result, but keeps a script that may raise."""
    return torch.jit.script(_assertion)


def _outside(indices: Tensor, count: int, skip: int | None) -> Tensor:
    indices = indices.long()
    outside = (indices < 0) | (indices >= count)
    return outside if skip is None else outside & (indices != skip)


@constant_result
def has_assertions(device_type: str) -> bool:
    return has_kernel_for_key("aten::_assert_async.msg", dispatch_key_of(device_type))
