"""The norms' launches in Triton."""

from types import SimpleNamespace

import torch
from torch import Tensor

from kernel_loader.extensions.ops.norms.triton_kernels import (
    STATISTICS,
    norm,
    norm_backward,
    norm_statistics,
)
from kernel_loader.extensions.shared.triton.launch import gpu_of, launch
from kernel_loader.extensions.shared.triton.rows import Rows, coded, rows_of

# The rows that fit in one program's registers.
_WIDEST, _WIDEST_BACKWARD = 16384, 8192
_RESIDENT_WARPS = 16  # of the backward kernel on one processor, at 128 registers a thread
_SPARE_BYTES = 16384  # of shared memory, for reductions and changes of layout
_MOST_TILES = 64  # that one program adds up in turn, which bounds the rounding of its sums


def _forward(
    centred: bool,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out: Tensor,
    total: Tensor | None,
) -> None:
    rows, eps = rows_of(x, residual, widest=_WIDEST), float(eps)
    weight, bias = _parameter("weight", weight, rows), _parameter("bias", bias, rows)
    statistics = None
    if rows.across > 1:
        strides = *rows.strides, None
        statistics = _statistics(centred, rows, (x, residual, None, None), strides, eps)
    launch(
        norm, rows.grid, x,
        x, residual, weight, bias, statistics, out, total, rows.sizes, *rows.strides, eps,
        *rows.constants, centred, num_warps=rows.warps,
    )  # fmt: skip


def _backward(
    centred: bool,
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    grad_x: Tensor,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None = None,
    grad_sum: Tensor | None = None,
) -> None:
    rows, eps = rows_of(x, grad_out, grad_sum, widest=_WIDEST_BACKWARD), float(eps)
    weight, statistics = _parameter("weight", weight, rows), None
    if rows.across > 1:
        strides = rows.strides[0], None, rows.strides[1]
        statistics = _statistics(centred, rows, (x, None, grad_out, weight), strides, eps)
    grads = grad_weight, grad_bias
    parts = rows.down if grad_weight is None and grad_bias is None else _parts(rows, x)
    sums = [g if g is None or parts == 1 else g.new_empty(parts, rows.width) for g in grads]
    launch(
        norm_backward, (parts * rows.across,), x,
        x, grad_out, grad_sum, weight, statistics, grad_x, *sums,
        rows.sizes, *rows.strides, eps, coded(parts), *rows.constants, centred,
        _stages(rows, x, 2 if grad_sum is None else 3), num_warps=rows.warps,
    )  # fmt: skip
    for partial, grad in zip(sums, grads, strict=True):
        if partial is not None and partial is not grad:
            torch.sum(partial, 0, out=grad)


def _parameter(name: str, parameter: Tensor | None, rows: Rows) -> Tensor | None:
    if parameter is None:
        return None
    if parameter.shape != (rows.width,):
        raise ValueError(f"{name} must have one float for each column of x")
    return parameter.contiguous()


def _statistics(
    centred: bool,
    rows: Rows,
    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    strides: tuple[object, ...],
    eps: float,
) -> Tensor:
    x = tensors[0]
    found = x.new_empty(rows.height, STATISTICS.value, dtype=torch.float32)
    arguments = *tensors, found, rows.sizes, *strides, eps, *rows.constants, centred
    launch(norm_statistics, (rows.down,), x, *arguments, num_warps=2 * rows.warps)
    return found


def _parts(rows: Rows, x: Tensor) -> int:
    """Whole waves of programs, and few, since each leaves a row of sums."""
    resident = gpu_of(x).processors * _RESIDENT_WARPS // rows.warps
    wave = max(resident // max(rows.across, 1), 1)
    return min(-(-rows.down // (wave * _MOST_TILES)) * wave, rows.down)


def _stages(rows: Rows, x: Tensor, inputs: int) -> int:
    """One more than the tiles that are fetched ahead, into shared memory, during the reductions."""
    gpu = gpu_of(x)
    if gpu.is_amd or rows.unit == 1 or rows.tile_height > 1:
        return 1
    resident_bytes = _WIDEST_BACKWARD * x.element_size() * inputs
    return min(1 + (gpu.shared_bytes - _SPARE_BYTES) // resident_bytes, 3)


def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, out: Tensor
) -> None:
    _forward(True, x, None, weight, bias, eps, out, None)


def _layer_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    grad_x: Tensor,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    _backward(True, grad_out, x, weight, eps, grad_x, grad_weight, grad_bias)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, out: Tensor) -> None:
    _forward(False, x, None, weight, None, eps, out, None)


def _rms_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    grad_x: Tensor,
    grad_weight: Tensor | None,
) -> None:
    _backward(False, grad_out, x, weight, eps, grad_x, grad_weight)


def _add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, out: Tensor, sum: Tensor
) -> None:
    _forward(False, x, residual, weight, None, eps, out, sum)


def _add_rms_norm_backward(
    grad_out: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    grad_x: Tensor,
    grad_weight: Tensor | None,
) -> None:
    _backward(False, grad_out, x, weight, eps, grad_x, grad_weight, grad_sum=grad_sum)


layer_norm = SimpleNamespace(forward=_layer_norm, backward=_layer_norm_backward)
rms_norm = SimpleNamespace(forward=_rms_norm, backward=_rms_norm_backward)
add_rms_norm = SimpleNamespace(forward=_add_rms_norm, backward=_add_rms_norm_backward)
