"""Several linear layers on one input as one `fused_linear`, with the steps around them.

This skips the layers' own calls, so it is only for inference, and for layers that have no hooks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from kernel_loader._dispatch.ops import call_kernel
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.extensions.core.modes import is_traced, watcher
from kernel_loader.extensions.core.torch_private import (
    functorch_active,
    has_global_hooks,
    jit_tracing,
)
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.extensions.shared.products.methods import MOST_ROWS
from kernel_loader.nn import QuantizedLinear
from kernel_loader.nn._torch_serves import torch_serves

MARK = "_kernel_loader_patched"  # pickles hold this name
NO_ACTIVATION, RELU, SILU, GELU, TANH_GELU = range(5)
# The stock classes that compute `x @ weight.T + bias`, and whether their weight is transposed.
LINEAR_CLASSES: dict[type, bool] = {torch.nn.Linear: False}

_ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
_forwards = {kind: kind.forward for kind in (torch.nn.Linear, QuantizedLinear)}  # as first seen


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centered: bool  # a LayerNorm


def is_plain_inference(x: Any) -> bool:
    """Whether nothing would differentiate, cast or trace what a layer does with x."""
    if type(x) is not Tensor or torch.is_grad_enabled() or x.is_nested:
        return False
    if not (x.is_cpu or jit_tracing()) and x.shape[:-1].numel() > MOST_ROWS:
        return False  # the vendor's product is the faster, and asking only costs time
    if is_traced() or functorch_active() or watcher() or has_global_hooks():
        return False
    if x.is_cpu:
        return not torch.is_autocast_enabled("cpu")
    return not (torch_serves("fused_linear", x) or autocast_dtype(x.device.type))


def has_own_hooks(module: Module) -> bool:
    """Or anything else that its call would run: a replaced `forward`, or a compiled one."""
    state = module.__dict__
    return bool(
        "forward" in state
        or state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or state.get("_compiled_call_impl")
    )


def stock_class(kind: Any) -> Any:
    """The class that `patch` made this one from; any other, such as its subclass, is its own."""
    is_patched = getattr(kind, "_patched_class", None) is kind
    return kind._stock_class if is_patched else kind


def project(
    x: Tensor,
    layers: Sequence[Any],
    activation: int = NO_ACTIVATION,
    gated: bool = False,
    residual: Tensor | None = None,
    norm: Norm | None = None,
) -> Sequence[Tensor] | None:
    """Each layer's output; None if they must be called. `is_plain_inference(x)` must hold."""
    weights, biases = [], []
    for layer in layers:
        if (weight := weight_of(layer)) is None:
            return None
        weights.append(weight)
        biases.append(layer._parameters.get("bias", False))  # the op refuses one that is not there
    return _fused(x, weights, biases, activation, gated, residual, norm)


def product(
    x: Tensor,
    weight: Any,
    bias: Tensor | None = None,
    activation: int = NO_ACTIVATION,
    residual: Tensor | None = None,
    norm: Norm | None = None,
) -> Tensor | None:
    """As `project`, for a weight that is no layer's own."""
    if isinstance(weight, QuantizedWeight):
        weight = QuantizedWeight._of(weight._packed, *weight._plan_key[:3])
    outputs = _fused(x, [weight], [bias], activation, False, residual, norm)
    return outputs and outputs[0]  # type: ignore[return-value]


def called(layer: Any, x: Tensor) -> Any:
    """`layer(x)`, by the short way if there is one. `is_plain_inference` must hold for the call."""
    outputs = project(x, (layer,)) if type(x) is Tensor else None
    return layer(x) if outputs is None else outputs[0]


def _fused(
    x: Tensor,
    weights: list[Any],
    biases: list[Any],
    activation: int,
    gated: bool,
    residual: Tensor | None,
    norm: Norm | None,
) -> Sequence[Tensor] | None:
    given = (x, weights, biases, _ACTIVATIONS[activation], gated, residual)
    before = () if norm is None else ("layer" if norm.centered else "rms", *norm[:3])
    return call_kernel("fused_linear", *given, *before)  # type: ignore[no-any-return]


def weight_of(layer: Any) -> Any:
    """None unless calling the layer would do nothing but multiply by it, and add the bias."""
    kind = type(layer)
    if getattr(kind, "forward", None) is _forwards[QuantizedLinear]:
        is_plain = type(layer._buffers["_packed"]) is Tensor and not has_own_hooks(layer)
        return layer._blocks() if is_plain and layer._substitute() is None else None
    stock = stock_class(kind)
    if stock not in LINEAR_CLASSES or MARK not in layer.__dict__ or has_own_hooks(layer):
        return None
    weight = layer._parameters.get("weight")
    if type(weight) is not Parameter or _forwards.setdefault(stock, stock.forward) != stock.forward:
        return None
    return weight.t() if LINEAR_CLASSES[stock] else weight
