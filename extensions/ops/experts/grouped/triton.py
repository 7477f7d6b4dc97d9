"""The launches of `grouped_linear` on a GPU. Forward is one launch, and waits for nothing."""

import torch
from torch import Tensor

from kernel_loader.extensions.ops.experts.grouped import triton_kernels as kernels
from kernel_loader.extensions.ops.experts.grouped.contract import counts_of
from kernel_loader.extensions.shared.blocks.formats import FLOATS, NAMES, PANEL_ROWS
from kernel_loader.extensions.shared.blocks.planes import Layout
from kernel_loader.extensions.shared.products import methods
from kernel_loader.extensions.shared.products.activations import ACTIVATION_NAMES
from kernel_loader.extensions.shared.triton.launch import WITH_ASSERTIONS, gpu_of, launch
from kernel_loader.extensions.shared.triton.products import launches, tiling
from kernel_loader.extensions.shared.triton.rows import coded


def forward(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None,
    format: int, activation: int, gated: bool, out: Tensor,
) -> None:  # fmt: skip
    (rows, inputs), experts = x.shape, len(offsets) - 1
    outputs = out.shape[1] * (2 if gated else 1)
    if bias is not None and bias.shape != (experts, outputs):
        raise ValueError("bias must be (experts, outputs)")
    if not inputs:  # a layout needs a column
        x, weight, format = x.new_zeros(rows, 1), x.new_zeros(experts, outputs, 1), FLOATS
    weight, layout, stride = _stack(x, weight, format, experts, outputs)
    method, gpu = methods.grouped_method(x, experts), gpu_of(x)
    if method == methods.ONE_ROW:
        tile = tiling.one_row_tile([layout], True, gpu)
    elif method == methods.FEW_ROWS:
        tile = tiling.few_rows_tile([layout], True, gpu)
    else:
        tile = tiling.many_rows_tile(layout, gpu)
    down = min(rows, rows // tile.rows + experts + 1)  # each group may end in a part of a tile
    launch(
        kernels.multiply_groups, (down * tile.across(out.shape[1], gated),), x,
        out, x.contiguous(), weight, None if bias is None else bias.contiguous(),
        offsets.contiguous(), *map(coded, (rows, experts, out.shape[1], stride)),
        layout, ACTIVATION_NAMES[activation], gated, *tile.constants,
        **tile.options, **WITH_ASSERTIONS,
    )  # fmt: skip


def backward(
    grad_out: Tensor, x: Tensor | None, weight: Tensor, offsets: Tensor, format: int, grad: Tensor
) -> None:
    """By cuBLAS, an expert at a time, so the host reads the offsets."""
    experts, outputs, start = len(offsets) - 1, grad_out.shape[1], 0
    grad.zero_()
    for expert, count in counts_of(offsets).items():
        rows = slice(start, start := start + count)
        if x is not None and format == FLOATS:
            torch.mm(grad_out[rows].t(), x[rows], out=grad[expert])
        else:
            packed = weight.unflatten(0, (experts, outputs // PANEL_ROWS))[expert]
            matrix = launches.blocks_of(packed, NAMES[format], outputs, grad.shape[1])
            launches.input_gradient(grad_out[rows], matrix, grad[rows])


def _stack(
    x: Tensor, weight: Tensor, format: int, experts: int, outputs: int
) -> tuple[Tensor, Layout, int]:
    """The weights, the layout of a row, and the stride from one expert to the next."""
    inputs = x.shape[1]
    if format != FLOATS:
        matrix = launches.blocks_of(weight, NAMES[format], experts * outputs, inputs)
        return matrix.values, matrix.layout, outputs * matrix.layout.stride
    if weight.shape != (experts, outputs, inputs) or weight.dtype != x.dtype:
        raise ValueError("weight must be (experts, outputs, inputs), in the dtype of x")
    if 64 * weight.stride(1) + inputs * weight.stride(2) >= 2**31:  # a tile's offsets have 32 bits
        weight = weight.contiguous()
    layout = Layout("floats", inputs, inputs, weight.stride(1), weight.stride(2))
    return weight, layout._replace(is_aligned=launches.rows_are_aligned(weight)), weight.stride(0)
