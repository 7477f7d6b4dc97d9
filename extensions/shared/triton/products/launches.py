"""Products on a GPU: ours for a few rows, and cuBLAS's on a part of the weight at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.shared.blocks.planes import Layout, layout_of, planes_shape
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.extensions.shared.products import methods
from kernel_loader.extensions.shared.triton.launch import WITH_ASSERTIONS, gpu_of, launch
from kernel_loader.extensions.shared.triton.products import kernels, tiling
from kernel_loader.extensions.shared.triton.rows import coded

_SCRATCH_VALUES = 1 << 25  # unpacked at once
_UNIT = 128  # rows or columns, so that cuBLAS gets aligned parts
_UNPACKED_VALUES = 2048  # by one program
_WIDEST_STEP = 512


class Matrix(NamedTuple):
    """A weight as the kernels read it."""

    values: Tensor
    layout: Layout
    outputs: int
    bias: Tensor | None = None

    @property
    def is_floats(self) -> bool:
        return not self.layout.low_bits


def matrix_of(
    x: Tensor, weight: Tensor, format: str | None, outputs: int, bias: Tensor | None
) -> Matrix:
    """It checks what the kernels rely on, since a traced program may be given any tensors."""
    inputs = x.shape[-1]
    if bias is not None and bias.shape != (outputs,):
        raise ValueError("bias must have one element for each output")
    bias = None if bias is None else bias.contiguous()
    if format:
        return blocks_of(weight, format, outputs, inputs)._replace(bias=bias)
    if weight.shape != (outputs, inputs) or weight.dtype != x.dtype:
        raise ValueError("weight must be (outputs, inputs), with the last size and dtype of x")
    return Matrix(weight, Layout("floats", inputs, inputs, inputs), outputs, bias)


def blocks_of(packed: Tensor, format: str, outputs: int, inputs: int) -> Matrix:
    """Only a tensor that was moved by itself is not in planes yet."""
    planes = QuantizedWeight._of(packed, format, outputs, inputs)._packed_as(True)._packed
    if planes.shape != planes_shape(format, outputs, inputs) or planes.dtype != torch.uint8:
        raise ValueError("weight does not have as many inputs as the last size of x")
    return Matrix(planes.contiguous(), layout_of(format, inputs), outputs)


def rows_are_aligned(floats: Tensor) -> bool:
    steps = (stride * floats.element_size() for stride in floats.stride()[:-1])
    return math.gcd(floats.data_ptr(), *steps) % 16 == 0


def method_for(x: Tensor, matrices: Sequence[Matrix]) -> str:
    return methods.method_for(x, [matrix.values for matrix in matrices if matrix.is_floats])


def multiply(
    x: Tensor,
    matrices: Sequence[Matrix],
    outs: Sequence[Tensor | None],
    activation: str | None = None,
    residual: Tensor | None = None,
    gain: Tensor | None = None,
    eps: float | None = None,
) -> None:
    """In one launch, on contiguous tensors. A second matrix whose output is None is gated."""
    rows, first = x.numel() // x.shape[-1], matrices[0].layout
    is_few = method_for(x, matrices) == methods.FEW_ROWS
    choose = tiling.few_rows_tile if is_few else tiling.one_row_tile
    is_wide = methods.is_wide([matrix.outputs for matrix in matrices])
    tile = choose([matrix.layout for matrix in matrices], is_wide, gpu_of(x))
    others = [None if matrix.layout == first else matrix.layout for matrix in matrices[1:]]
    if len(matrices) == 2 and outs[1] is None:
        programs = tile.across(matrices[0].outputs, gated=True)
        if is_few and matrices[0].is_floats:
            first = first._replace(is_aligned=all(rows_are_aligned(m.values) for m in matrices))
    else:
        programs = sum(tile.across(matrix.outputs) for matrix in matrices)
    operands: list[Any] = []
    for matrix, out in zip(matrices, outs, strict=False):
        operands += matrix.values, matrix.bias, out, coded(matrix.outputs)
    operands += (None, None, None, coded(0)) * (3 - len(matrices))
    layouts = [first, *others, None, None][:3]
    launch(
        kernels.multiply, (programs * (1 if is_few else rows),), x,
        x, None if rows == 1 else coded(rows), gain, eps, residual, *operands,
        *layouts, activation, *tile.constants, **tile.options,
    )  # fmt: skip


def linear(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """For any number of rows."""
    if not out.numel():
        return
    if method_for(x, [matrix]) != methods.LIBRARY:
        multiply(x.contiguous(), [matrix], [out])
        return
    outputs, inputs = matrix.outputs, x.shape[-1]
    out = out.view(-1, outputs)
    x, step = (
        x.reshape(len(out), inputs),
        outputs if matrix.is_floats else _part_of(outputs, inputs),
    )
    values = matrix.values if matrix.is_floats else x.new_empty((step, inputs))
    for start in range(0, outputs, step):
        part, count = slice(start, start + step), min(step, outputs - start)
        if not matrix.is_floats:
            unpack(matrix._replace(values=matrix.values.flatten(0, 1)[part]), values[:count])
        if matrix.bias is None:
            torch.mm(x, values[:count].t(), out=out[:, part])
        else:
            torch.addmm(matrix.bias[part], x, values[:count].t(), out=out[:, part])


def input_gradient(grad_out: Tensor, matrix: Matrix, grad_x: Tensor) -> None:
    """By columns of the weight, so that each sum is rounded once."""
    if not grad_x.numel():
        return
    outputs, inputs = matrix.outputs, matrix.layout.inputs
    grad_x, step = grad_x.view(-1, inputs), _part_of(inputs, outputs)
    grads, scratch = grad_out.reshape(len(grad_x), outputs), grad_x.new_empty(outputs * step)
    for start in range(0, inputs, step):
        count = min(step, inputs - start)
        values = scratch[: outputs * count].view(outputs, count)
        unpack(matrix, values, first=start)
        torch.mm(grads, values, out=grad_x[:, start : start + count])


def unpack(matrix: Matrix, out: Tensor, ids: Tensor | None = None, first: int = 0) -> None:
    """Fills a contiguous matrix with the rows `ids`, or the first ones, from the column `first`."""
    (height, width), layout = out.shape, matrix.layout
    step = min(1 << (layout.inputs - 1).bit_length(), _WIDEST_STEP)
    tile = _UNPACKED_VALUES // step
    launch(
        kernels.unpack, (-(-height // tile) * -(-width // step),), out,
        out, matrix.values, ids, *map(coded, (matrix.outputs, height, first, width)),
        layout, tile, step, **({} if ids is None else WITH_ASSERTIONS),
    )  # fmt: skip


def _part_of(length: int, other: int) -> int:
    """Of a matrix's side, such that the part fits the scratch memory."""
    return min(max(_SCRATCH_VALUES // (other or 1) // _UNIT, 1) * _UNIT, length)
