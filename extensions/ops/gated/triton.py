# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The gated activations in Triton."""

from types import SimpleNamespace

import triton
import triton.language as tl
from torch import Tensor

from kernel_loader.extensions.shared.triton import tiles
from kernel_loader.extensions.shared.triton.functions import fraction_and_slope
from kernel_loader.extensions.shared.triton.launch import launch
from kernel_loader.extensions.shared.triton.rows import rows_of

_WIDEST = 512  # a row's last tile wastes little


@triton.jit
def gated(
    Gate, Up, GradOut, Out, GradGate, sizes, gate_strides, up_strides, grad_strides,
    UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, KIND: tl.constexpr,
):  # fmt: skip
    """Given `GradOut`, it is the backward pass, and `Out` gets the gradient of `Up`."""
    height, width = tiles.extent(sizes, UNIT)
    down, start = tiles.place(width, BLOCK, True)
    row, column = tiles.rows_at(down, height, ROWS), tiles.columns_from(start, BLOCK)
    real = (row < height) & (column < width)
    gate = tiles.load_float(Gate, gate_strides, sizes, row, column, real, UNIT)
    factor = tiles.load_float(Up, up_strides, sizes, row, column, real, UNIT)
    fraction, slope = fraction_and_slope(gate, KIND)
    if GradOut is not None:
        grad = tiles.load_float(GradOut, grad_strides, sizes, row, column, real, UNIT)
        tiles.store(GradGate, width, row, column, grad * factor * (fraction + gate * slope), real)
        factor = grad
    tiles.store(Out, width, row, column, gate * fraction * factor, real)


def _run(
    kind: str, gate: Tensor, up: Tensor, grad: Tensor | None, out: Tensor, grad_gate: Tensor | None
) -> None:
    rows = rows_of(gate, up, grad, widest=_WIDEST)
    arguments = gate, up, grad, out, grad_gate, rows.sizes, *rows.strides, *rows.constants, kind
    launch(gated, rows.grid, gate, *arguments, num_warps=rows.warps)


def _silu(gate: Tensor, up: Tensor, out: Tensor) -> None:
    _run("silu", gate, up, None, out, None)


def _silu_backward(
    grad_out: Tensor, gate: Tensor, up: Tensor, grad_gate: Tensor, grad_up: Tensor
) -> None:
    _run("silu", gate, up, grad_out, grad_up, grad_gate)


def _gelu(gate: Tensor, up: Tensor, approximate: str, out: Tensor) -> None:
    _run(approximate, gate, up, None, out, None)


def _gelu_backward(
    grad_out: Tensor, gate: Tensor, up: Tensor, approximate: str, grad_gate: Tensor, grad_up: Tensor
) -> None:
    _run(approximate, gate, up, grad_out, grad_up, grad_gate)


silu_and_mul = SimpleNamespace(forward=_silu, backward=_silu_backward)
gelu_and_mul = SimpleNamespace(forward=_gelu, backward=_gelu_backward)
