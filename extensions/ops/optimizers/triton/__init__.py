"""The launches on GPUs: one for Adam or SGD, two for the norm and three for LAMB, for any list."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from kernel_loader.extensions.ops.optimizers import layouts
from kernel_loader.extensions.ops.optimizers.checks import check_device_settings, device_settings_in
from kernel_loader.extensions.ops.optimizers.triton import norms, steps
from kernel_loader.extensions.ops.optimizers.triton.table import Table, table_of
from kernel_loader.extensions.shared.triton.launch import gpu_of, launch

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_THREADS = 128
# A thread's share of a block is 16 bytes of a half type. A chunk is long enough to repay the
# search for its tensor. The norm reads only one list, so it keeps more of that in flight.
_STEP = {"CHUNK": 8192, "BLOCK": 8 * _THREADS}
_NORM = {"CHUNK": 32768, "BLOCK": 32 * _THREADS}
_SUMS_AT_ONCE = 2048
_ROLES_WITH_ELEMENTS = 6
_LOG_OF_ZERO = -1e4  # as good, and finite


def _adam(coupled_decay: float, decoupled_decay: float, **inputs: Any) -> None:
    for table, types in _tables(inputs):
        _step(steps.adam, table, types, inputs, coupled_decay, decoupled_decay, _moments(inputs))


def _sgd(
    weight_decay: float, momentum: float, dampening: float, nesterov: bool, **inputs: Any
) -> None:
    for table, types in _tables(inputs):
        _step(steps.sgd, table, types, inputs, weight_decay, momentum, 1 - dampening, nesterov)


def _lamb(weight_decay: float, **inputs: Any) -> None:
    for table, types in _tables(inputs):
        sums = table.cells.new_empty((2, table.chunks), dtype=torch.float32)
        trusts = sums.new_empty(table.tensors)
        _step(steps.lamb_measure, table, types, inputs, weight_decay, _moments(inputs), sums)
        _launch(norms.trust_ratios, table.tensors, *table, sums, trusts, BLOCK=_SUMS_AT_ONCE)
        _step(steps.lamb_apply, table, types, inputs, weight_decay, _moments(inputs), trusts)


def _grad_norm(grads: list[Tensor], norm_type: float, norm: Tensor) -> None:
    if norm_type != 2:
        raise ValueError(f"norm_type is {norm_type}; this kernel needs 2")
    layouts.check_lists([grads])
    flat = layouts.in_any_order(grads)
    cells, tensors, chunks = table_of([flat], _NORM["CHUNK"])
    sums = norm.new_empty(chunks)
    _launch(norms.chunk_squares, chunks, cells, tensors, sums, _DTYPES[flat[0].dtype], **_NORM)
    _launch(norms.total_norm, 1, sums, chunks, norm, BLOCK=_SUMS_AT_ONCE)


adam_step = SimpleNamespace(forward=_adam)
sgd_step = SimpleNamespace(forward=_sgd)
lamb_step = SimpleNamespace(forward=_lamb)
grad_norm = SimpleNamespace(forward=_grad_norm)


def _tables(inputs: dict[str, Any]) -> Iterator[tuple[Table, tuple[Any, ...]]]:
    """Each with its roles' dtypes. There is one, unless parameters share memory."""
    roles, counts = [*layouts.roles_of(inputs)], inputs.get("device_steps") or []
    layouts.check_lists(roles)
    if not isinstance(roles[0], layouts.Flat):
        check_device_settings(inputs["params"], device_settings_in(inputs))
    roles += [[]] * (_ROLES_WITH_ELEMENTS - len(roles))
    types = tuple(_DTYPES[tensors[0].dtype] if tensors else None for tensors in (*roles, counts))
    for *turn, own_counts in layouts.turns([*roles, counts]):
        with layouts.flattened(turn) as flat:
            yield table_of([*flat, own_counts], _STEP["CHUNK"]), types


def _moments(inputs: dict[str, Any]) -> tuple[float, ...]:
    """A kernel gets float32, in which a beta near 1 has lost the digits that these keep."""
    betas = inputs["beta1"], inputs["beta2"]
    logs = [math.log(beta) if beta else _LOG_OF_ZERO for beta in betas]
    return (*betas, 1 - betas[0], 1 - betas[1], *logs, inputs["eps"], inputs["step"])


def _step(
    kernel: Any, table: Table, types: tuple[Any, ...], inputs: dict[str, Any], *own: Any
) -> None:
    names = ("device_lr", "device_grad_scale", "found_inf", "lr", "grad_factor")
    shared = [inputs[name] for name in names]
    _launch(kernel, table.chunks, table.cells, table.tensors, *shared, *own, types, **_STEP)


def _launch(kernel: Any, programs: int, on: Tensor, *arguments: Any, **named: Any) -> None:
    warps = _THREADS // (64 if gpu_of(on).is_amd else 32)
    launch(kernel, (programs,), on, on, *arguments, num_warps=warps, **named)
