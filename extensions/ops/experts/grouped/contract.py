"""The formula, checks, launches and gradient of `grouped_linear`. Feature: quantized."""

import itertools
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_dtype,
    size_class,
)
from kernel_loader.extensions.core.autocast import Casts, lower
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.indices import check_values
from kernel_loader.extensions.core.modes import can_read, is_traced, wants_grad
from kernel_loader.extensions.core.torch_private import functorch_active, jit_tracing
from kernel_loader.extensions.ops.experts import GROUPED_LINEAR
from kernel_loader.extensions.runtime.launcher import only_passes_on
from kernel_loader.extensions.shared.blocks.formats import FLOATS, NUMBERS, PANEL_ROWS
from kernel_loader.extensions.shared.blocks.product import (
    Weight,
    check_blocks,
    floats_or_blocks,
    unpacked_product,
)
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.extensions.shared.products.activations import (
    ACTIVATION_CODES,
    ACTIVATIONS,
    Activation,
)
from kernel_loader.extensions.shared.products.checks import grouped_limits
from kernel_loader.extensions.shared.products.host import product_size, shape_traits

_BAD_OFFSETS = "offsets must rise from 0 to at most the number of rows of x"


@GROUPED_LINEAR.reference
def grouped_linear(
    x: Tensor,
    weight: Annotated[Weight, floats_or_blocks],
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    """Multiplies each expert's rows, as `moe_dispatch` gives them, by that expert's matrix.

    `weight` is `(experts, outputs, inputs)`, and `bias` is `(experts, outputs)`. A
    `QuantizedWeight` is `(experts * outputs, inputs)`, where `outputs` is a multiple of 32, or of
    64 if `gated`. `activation` is as in `fused_linear`. With `gated`, the first half of the
    outputs, after the activation, multiplies the second. Rows past the last offset give zeros.
    """
    rises = (offsets[1:] >= offsets[:-1]).all()
    check_values(rises & (offsets[0] == 0) & (offsets[-1] <= x.shape[0]), _BAD_OFFSETS)
    experts = offsets.shape[0] - 1
    # The gradient of an index is as large as the stack; `unbind` builds one for all of them.
    matrices = weight.unbind() if isinstance(weight, Tensor) else None
    biases = [None] * experts if bias is None else bias.unbind()

    def product(rows: Tensor, expert: int) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return unpacked_product(rows, of_expert(weight, expert, experts), biases[expert])
        assert matrices is not None
        return F.linear(rows, matrices[expert], biases[expert])

    if can_read(offsets) and not functorch_active():
        counts = counts_of(offsets) or {0: 0}
        spare = x.shape[0] - sum(counts.values())
        out = torch.cat([*map(product, x.split_with_sizes([*counts.values(), spare]), counts)])
        out = F.pad(out, (0, 0, 0, spare)) if spare else out
    else:  # a traced program cannot cut x by values, so each expert sees all the rows
        owners, out = expert_of_each(x, offsets)[:, None], x.new_zeros(())
        for expert in range(experts):
            out = product(x.where(owners == expert, 0), expert).where(owners == expert, out)
    return _activated(out, activation, gated)


def counts_of(offsets: Tensor) -> dict[int, int]:
    """The number of rows of each expert that has any. The host waits for the device."""
    spans = enumerate(itertools.pairwise(offsets.tolist()))
    return {expert: end - start for expert, (start, end) in spans if end > start}


def expert_of_each(rows: Tensor, offsets: Tensor) -> Tensor:
    """The number of experts, for a row past the last offset."""
    places = torch.arange(rows.shape[0], device=rows.device)
    return (places[:, None] >= offsets[1:]).sum(1)


def of_expert(weight: QuantizedWeight, expert: int, experts: int) -> QuantizedWeight:
    format, rows, inputs, _ = weight._plan_key
    panels = rows // experts // PANEL_ROWS
    packed = weight._packed[expert * panels : (expert + 1) * panels]
    return QuantizedWeight._of(packed, format, rows // experts, inputs)


def _activated(out: Tensor, activation: str | None, gated: bool) -> Tensor:
    half = out.shape[1] // 2
    first = out[:, :half] if gated else out
    first = ACTIVATIONS[activation](first) if activation else first
    return first * out[:, half:] if gated else first


@GROUPED_LINEAR.autocast
def _casts(autocast_dtype: torch.dtype, x: Tensor, weight: Weight, bias: Tensor | None) -> Casts:
    return lower(autocast_dtype, x=x, weight=weight, bias=bias)


@GROUPED_LINEAR.check
def _check(
    x: Tensor,
    weight: Weight,
    offsets: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
) -> Facts:
    check_dtype("x", x, FLOAT_DTYPES)
    check_dtype("offsets", offsets, INDEX_DTYPES)
    if x.dim() != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (rows, inputs)")
    if offsets.dim() != 1 or offsets.shape[0] < 2:
        raise ValueError(f"offsets has shape {tuple(offsets.shape)}; it must be (experts + 1,)")
    (rows, inputs), experts = x.shape, offsets.shape[0] - 1
    if isinstance(weight, QuantizedWeight):
        check_blocks(x, weight, None)
        outputs, unit = weight.shape[0] // experts, PANEL_ROWS * (2 if gated else 1)
        if weight.shape[0] % (experts * unit):
            raise ValueError(
                f"weight has {weight.shape[0]} rows; each of the {experts} experts needs "
                f"the same multiple of {unit}"
            )
    else:
        check_dtype("weight", weight, (x.dtype,))
        if weight.dim() != 3 or weight.shape[0] != experts or weight.shape[2] != inputs:
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}; it must be ({experts}, outputs, "
                f"{inputs}), for the experts of offsets and the inputs of x"
            )
        outputs = weight.shape[1]
        if gated and outputs % 2:
            raise ValueError(f"weight has {outputs} outputs; gated needs an even number")
    if bias is not None:
        check_dtype("bias", bias, (x.dtype,))
        if bias.shape != (experts, outputs):
            raise ValueError(
                f"bias has shape {tuple(bias.shape)}; it must be ({experts}, {outputs})"
            )

    features = ["quantized"] if isinstance(weight, QuantizedWeight) else []
    limits: dict[str, Any] = {"formats": weight.format} if features else {}  # type: ignore[union-attr]
    if is_traced():  # where the reference does the work of all experts for each row
        return Facts(features, None, limits | {"shapes": ("few_rows",)})
    limits |= grouped_limits(x, experts, activation)
    each = -(-rows // experts)
    if isinstance(weight, QuantizedWeight):
        return Facts(features, size_class(x.numel()), limits)
    limits["shapes"] = shape_traits(each, outputs, inputs, weight.stride(2) != 1)
    return Facts(features, product_size(each, outputs * inputs), limits)


@GROUPED_LINEAR.steps
@only_passes_on
def _multiply(
    kernels: Any,
    x: Tensor,
    weight: Weight,
    offsets: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
) -> Any:
    if isinstance(weight, QuantizedWeight):
        stack, format = weight._packed, NUMBERS[weight.format]
    else:
        stack, format = weight, FLOATS
    operands = x, stack, offsets, bias, format, x.shape[1]
    # A gradient needs the sums themselves, and a trace may be asked for one later.
    if any(map(wants_grad, (x, stack, bias))) or (not is_compiling() and jit_tracing()):
        return _activated(kernels.forward(*operands, 0, False)[0], activation, gated)
    return kernels.forward(*operands, ACTIVATION_CODES[activation], gated)[0]


@GROUPED_LINEAR.outputs("out")
def _out(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None,
    format: int, inputs: int, activation: int, gated: bool,
) -> Tensor:  # fmt: skip
    """`activation` counts from 1 in its Literal. A quantized weight is its blocks."""
    experts = offsets.shape[0] - 1
    outputs = weight.shape[1] if format == FLOATS else weight.shape[0] // experts * PANEL_ROWS
    return x.new_empty((x.shape[0], outputs // 2 if gated else outputs))


@GROUPED_LINEAR.outputs("grad", of="backward")
def _grad(
    grad_out: Tensor, x: Tensor | None, weight: Tensor, offsets: Tensor, format: int, inputs: int
) -> Tensor:
    """That of a float weight, or else that of x."""
    if format == FLOATS:
        return weight.new_empty(weight.shape)
    return grad_out.new_empty((grad_out.shape[0], inputs))


@GROUPED_LINEAR.gradient(saved_only_for={"x": ["weight"]})
def _gradient(
    kernels: Any,
    grad_out: Tensor,
    x: Tensor | None,
    weight: Tensor,
    offsets: Tensor,
    format: int,
    inputs: int,
    activation: int,
    gated: bool,
    wants_x: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> dict[str, Tensor]:
    if activation or gated:
        raise RuntimeError("grouped_linear was traced without gradients; trace it with them")
    found = {}
    if wants_bias:
        sums = grad_out.new_zeros((offsets.shape[0], grad_out.shape[1]), dtype=torch.float32)
        found["bias"] = sums.index_add(0, expert_of_each(grad_out, offsets), grad_out.float())[:-1]
    if wants_x and format == FLOATS:
        operands = grad_out, weight.mT, offsets, None, format, grad_out.shape[1]
        (found["x"],) = kernels.forward(*operands, 0, False)
    if wants_weight and x is not None and torch.is_grad_enabled():  # for a second derivative
        owners = expert_of_each(x, offsets)[:, None]
        masks = (owners == expert for expert in range(weight.shape[0]))
        found["weight"] = torch.stack([grad_out.where(m, 0).t() @ x.where(m, 0) for m in masks])
    elif wants_weight or (wants_x and format != FLOATS):
        name = "weight" if wants_weight else "x"
        (found[name],) = kernels.backward(grad_out, x, weight, offsets, format, inputs)
    return found
