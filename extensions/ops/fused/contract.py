"""The formula, checks and launch of `fused_linear`. Feature: quantized."""

import functools
from typing import Annotated, Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.arguments import Finite, check_dtype, size_class
from kernel_loader.extensions.core.autocast import Casts, lower
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.rows import check_rows, row_features, widened
from kernel_loader.extensions.ops.fused import FUSED_LINEAR, MOST_WEIGHTS
from kernel_loader.extensions.runtime.launcher import only_passes_on
from kernel_loader.extensions.shared.blocks.formats import FLOATS, NUMBERS
from kernel_loader.extensions.shared.blocks.product import Weight, check_blocks, unpacked_product
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.extensions.shared.products.activations import (
    ACTIVATION_CODES,
    ACTIVATIONS,
    Activation,
)
from kernel_loader.extensions.shared.products.checks import (
    block_limits,
    check_projection,
    kernel_limits,
    product_facts,
)

Norm = Literal["rms", "layer"]

NORM_CODES = {name: code for code, name in enumerate((None, *get_args(Norm)))}


def _list_of(kinds: tuple[type, ...], meaning: str, name: str, value: Any) -> list[Any]:
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} must be a list of {meaning}, not {type(value).__name__}")
    for item in value:
        if not isinstance(item, kinds):
            raise TypeError(f"{name} must hold {meaning}, not {type(item).__name__}")
    return list(value)


def _weights(name: str, value: Any) -> list[Weight]:
    return _list_of((Tensor, QuantizedWeight), "tensors or QuantizedWeights", name, value)


def _biases(name: str, value: Any) -> list[Tensor | None]:
    return _list_of((Tensor, type(None)), "tensors or None", name, value)


@FUSED_LINEAR.reference
def fused_linear(
    x: Tensor,
    weights: Annotated[list[Weight], _weights],
    biases: Annotated[list[Tensor | None], _biases] | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    norm: Norm | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: Finite = 1e-6,
) -> tuple[Tensor, ...]:
    """Multiplies `x` by up to three weights, and returns a tuple of the outputs.

    - `weights` are all tensors or all `QuantizedWeight`s. `biases` has an entry for each.
    - `norm` is `"rms"` or `"layer"`, and applies to `x` first. Only `"layer"` takes `norm_bias`.
    - `activation` is `"relu"`, `"silu"`, `"gelu"` or `"gelu_tanh"`. It needs one weight, or
      `gated`.
    - `gated` multiplies the first of two outputs, after its activation, by the second.
    - `residual` is added last, and needs one weight.
    """
    if norm and x.numel():
        wide, shape = widened(x), x.shape[-1:]
        scale, shift = (None if p is None else p.to(wide.dtype) for p in (norm_weight, norm_bias))
        if norm == "rms":
            x = F.rms_norm(wide, shape, scale, eps).to(x.dtype)
        else:
            x = F.layer_norm(wide, shape, scale, shift, eps).to(x.dtype)
    outputs = [
        unpacked_product(x, weight, bias)
        if isinstance(weight, QuantizedWeight)
        else F.linear(x, weight, bias)
        for weight, bias in zip(weights, biases or [None] * len(weights), strict=True)
    ]
    if activation:
        outputs[0] = ACTIVATIONS[activation](outputs[0])
    if gated:
        return (outputs[0] * outputs[1],)
    return tuple(outputs) if residual is None else (outputs[0] + residual,)


@FUSED_LINEAR.autocast
def _casts(
    autocast_dtype: torch.dtype, x: Tensor, weights: Any, biases: Any, residual: Tensor | None
) -> Casts:
    return lower(autocast_dtype, x=x, weights=weights, biases=biases, residual=residual)


@FUSED_LINEAR.check
def _check(
    x: Tensor,
    weights: list[Weight],
    biases: list[Tensor | None] | None,
    activation: str | None,
    gated: bool,
    residual: Tensor | None,
    **of_norm: Any,
) -> Facts:
    count, shape = len(weights), check_rows("x", x)
    if not 1 <= count <= MOST_WEIGHTS:
        raise ValueError(f"weights has {count} items; it must have 1 to {MOST_WEIGHTS}")
    if biases is not None and len(biases) != count:
        raise ValueError(f"biases has {len(biases)} items, but weights has {count}")
    formats = [weight.format for weight in weights if isinstance(weight, QuantizedWeight)]
    if formats and len(formats) < count:
        raise TypeError("weights must be all tensors, or all QuantizedWeights")
    check: Any = check_blocks if formats else functools.partial(check_projection, "x")
    for weight, bias in zip(weights, biases or [None] * count, strict=True):
        check(x, weight, bias)
    outputs = [weight.shape[0] for weight in weights]
    if gated and (count != 2 or outputs[0] != outputs[1]):
        raise ValueError(f"gated needs two weights with as many outputs, not {outputs}")
    if count > 1 and (residual is not None or (activation and not gated)):
        name = "activation" if residual is None else "residual"
        raise ValueError(f"{name} needs a single weight, but weights has {count}")
    if residual is not None:
        check_dtype("residual", residual, (x.dtype,))
        if residual.shape != (*shape[:-1], outputs[0]):
            raise ValueError(
                f"residual has shape {tuple(residual.shape)}; it must be that of the output, "
                f"{(*shape[:-1], outputs[0])}"
            )
    _check_norm(x, **of_norm)
    if limits := kernel_limits(x, weights):
        limits["biased"] = tuple(bias is not None for bias in biases or [None] * count)
        limits["steps"] = (activation or "", of_norm["norm"] or "")
    if isinstance(weights[0], QuantizedWeight):
        limits |= block_limits(x)
        return Facts(["quantized"], size_class(x.numel()), {"formats": tuple(formats), **limits})
    facts = product_facts(x, weights[0])
    return Facts(facts.features, facts.size, {**(facts.limits or {}), **limits})


def _check_norm(
    x: Tensor, norm: str | None, norm_weight: Tensor | None, norm_bias: Tensor | None, eps: float
) -> None:
    for name, parameter, norms in (
        ("norm_weight", norm_weight, ("rms", "layer")),
        ("norm_bias", norm_bias, ("layer",)),
    ):
        if parameter is not None and norm not in norms:
            raise ValueError(f"{name} needs norm to be {' or '.join(map(repr, norms))}")
        if parameter is not None and parameter.shape != x.shape[-1:]:
            raise ValueError(
                f"{name} has shape {tuple(parameter.shape)}; it must be ({x.shape[-1]},), "
                "the last dimension of x"
            )
    row_features(x, norm_weight=norm_weight, norm_bias=norm_bias)  # for its check of dtypes
    if eps < 0:
        raise ValueError(f"eps is {eps}; it must not be negative")


@FUSED_LINEAR.steps
@only_passes_on
def _multiply(
    kernels: Any,
    x: Tensor,
    weights: list[Weight],
    biases: list[Tensor | None] | None,
    activation: str | None,
    gated: bool,
    residual: Tensor | None,
    norm: str | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    operands: list[Any] = []
    for weight, bias in zip(weights, biases or [None] * len(weights), strict=True):
        if isinstance(weight, QuantizedWeight):
            operands += (weight._packed, bias, NUMBERS[weight.format], weight.shape[0])
        else:
            operands += (weight, bias, FLOATS, weight.shape[0])
    operands += (None, None, FLOATS, 0) * (MOST_WEIGHTS - len(weights))
    before = (norm_weight, norm_bias, NORM_CODES[norm], eps)
    after = (ACTIVATION_CODES[activation], gated, residual)
    return tuple(kernels.forward(x, *before, *after, *operands)[: len(weights) - gated])


@FUSED_LINEAR.outputs("out", "out_2", "out_3")
def _outputs(
    x: Tensor,
    norm_weight: Tensor | None, norm_bias: Tensor | None, norm: int, eps: float,
    activation: int, gated: bool, residual: Tensor | None,
    weight: Tensor, bias: Tensor | None, format: int, outputs: int,
    weight_2: Tensor | None, bias_2: Tensor | None, format_2: int, outputs_2: int,
    weight_3: Tensor | None, bias_3: Tensor | None, format_3: int, outputs_3: int,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """`norm` and `activation` count from 1 in their Literals. A quantized weight is its blocks."""
    rows = x.shape[:-1]
    return (
        x.new_empty((*rows, outputs)),
        None if weight_2 is None or gated else x.new_empty((*rows, outputs_2)),
        None if weight_3 is None else x.new_empty((*rows, outputs_3)),
    )
