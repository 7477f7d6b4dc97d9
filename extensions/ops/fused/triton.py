"""The launches of `fused_linear` on a GPU. One row takes one launch, and a few rows at most two."""

from torch import Tensor

from kernel_loader.extensions.ops.fused import triton_kernels as kernels
from kernel_loader.extensions.ops.fused.contract import NORM_CODES
from kernel_loader.extensions.shared.blocks.formats import NAMES
from kernel_loader.extensions.shared.products.activations import ACTIVATION_NAMES
from kernel_loader.extensions.shared.products.methods import FEW_ROWS, LIBRARY
from kernel_loader.extensions.shared.triton.launch import launch
from kernel_loader.extensions.shared.triton.products import launches
from kernel_loader.extensions.shared.triton.rows import coded

_NORMS = [*NORM_CODES]
_BLOCK = 2048


def forward(
    x: Tensor,
    norm_weight: Tensor | None, norm_bias: Tensor | None, norm: int, eps: float,
    activation: int, gated: bool, residual: Tensor | None,
    weight: Tensor, bias: Tensor | None, format: int, outputs: int,
    weight_2: Tensor | None, bias_2: Tensor | None, format_2: int, outputs_2: int,
    weight_3: Tensor | None, bias_3: Tensor | None, format_3: int, outputs_3: int,
    out: Tensor, out_2: Tensor | None, out_3: Tensor | None,
) -> None:  # fmt: skip
    given = [
        (weight, format, outputs, bias),
        (weight_2, format_2, outputs_2, bias_2),
        (weight_3, format_3, outputs_3, bias_3),
    ]
    matrices = [
        launches.matrix_of(x, values, NAMES.get(number), count, added)
        for values, number, count, added in given
        if values is not None
    ]
    x, step, outs = x.contiguous(), ACTIVATION_NAMES[activation], [out, out_2, out_3]
    residual = _fitting("residual", residual, out.shape)
    gain = _fitting("norm_weight", norm_weight, x.shape[-1:])
    shift = _fitting("norm_bias", norm_bias, x.shape[-1:])

    method = launches.method_for(x, matrices)
    is_fused = method != LIBRARY and not (gated and format != format_2)
    if is_fused and method != FEW_ROWS and _NORMS[norm] == "rms":
        launches.multiply(x, matrices, outs, step, residual, gain, float(eps))
        return
    if norm and x.numel():
        x = _normalized(x, gain, shift, float(eps), centered=_NORMS[norm] == "layer")
    if is_fused:
        launches.multiply(x, matrices, outs, step, residual)
        return
    up = out.new_empty(out.shape) if gated else None
    for matrix, target in zip(matrices, [out, up if gated else out_2, out_3], strict=False):
        assert target is not None
        launches.linear(x, matrix, target)
    if step or gated or residual is not None:
        count, unit = out.numel(), 1 if outputs % 8 else 8
        grid = (-(-count // _BLOCK),)
        launch(kernels.finish, grid, out, out, up, residual, coded(count), step, unit, _BLOCK)


def _normalized(
    x: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float, centered: bool
) -> Tensor:
    out, inputs = x.new_empty(x.shape), x.shape[-1]
    block = min(1 << (inputs - 1).bit_length(), 2 * _BLOCK)
    arguments = out, x, gain, shift, eps, centered, inputs, block
    launch(kernels.normalize, (x.numel() // inputs,), x, *arguments, num_warps=-(-block // 1024))
    return out


def _fitting(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """A traced program may be given any tensors."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")
    return None if tensor is None else tensor.contiguous()
