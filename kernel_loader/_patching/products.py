"""Several linear layers on one input in one native call, with what follows them fused in.

This skips the layers' own calls, so it is for eager inference on a CPU, and only for layers that
nothing watches. The loader still chooses: any backend but our own gets its calls one by one.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, Parameter
from transformers.pytorch_utils import Conv1D

from kernel_loader._dispatch import recording
from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.core.torch_private import (
    empty_strided_cpu,
    function_modes,
    has_global_hooks,
    in_forward_ad,
)
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.nn import QuantizedLinear

MARK = "_kernel_loader_patched"  # pickles hold this name
NO_ACTIVATION, RELU, SILU, GELU, TANH_GELU = range(5)  # as in csrc/matmul/output.h

_FORMAT_NUMBERS = {name: number for number, name in enumerate(FORMATS)}
_STOCK_FORWARDS = {kind: kind.forward for kind in (torch.nn.Linear, Conv1D, QuantizedLinear)}


class _Site(NamedTuple):
    launch: Any
    layouts: tuple[tuple[Any, ...], ...]  # of the outputs
    backend: str


def is_plain_inference(x: Any) -> bool:
    """Whether nothing would record, cast or watch what a layer does with x."""
    if type(x) is not Tensor or is_compiling() or torch.is_grad_enabled() or not x.is_cpu:
        return False
    if torch.is_autocast_enabled("cpu") or function_modes():
        return False
    return not in_forward_ad() and is_unobserved((x,)) and not has_global_hooks()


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
) -> list[Tensor] | None:
    """Each layer's output; None if they must be called. `is_plain_inference(x)` must hold."""
    operands, key = [], [x.shape, x.dtype, gated]
    for layer in layers:
        if (operand := _operand(layer)) is None:
            return None
        operands.append(operand)
        key += operand[3]
    served = kernel("linear" if operands[0][2] < 0 else "quantized_linear")
    site: Any = served._plans.get(layout := tuple(key))
    if site is None:
        served._plans.add(layout, _site(served, x, layers, operands, gated))  # type: ignore[arg-type]
        site = served._plans.get(layout, (None,))
    if (site := site[0]) is None:
        return None
    outputs = [empty_strided_cpu(*each) for each in site.layouts]  # type: ignore[misc]
    fields = [x, residual, activation, gated]
    for (weight, bias, format, _), out in zip(operands, (*outputs, None), strict=False):
        fields += (weight, bias, format, out)
    try:
        site.launch(*fields)
    except ValueError:  # such as a bias of another dtype; the layers know what to do
        return None
    for calls in tuple(recording.active):
        calls._add(site.backend, {})
    return outputs


def called(layer: Any, x: Tensor) -> Any:
    """`layer(x)`, by the short way if there is one. `is_plain_inference` must hold for the call."""
    outputs = project(x, (layer,)) if type(x) is Tensor and x.is_cpu else None
    return layer(x) if outputs is None else outputs[0]


def _operand(layer: Any) -> tuple[Tensor, Tensor | None, int, tuple[Any, ...]] | None:
    """Its weight, its bias, the format's number or -1, and what else routing depends on."""
    own_kind: Any = type(layer)
    kind = _stock(own_kind)
    if kind is None or kind.forward is not _STOCK_FORWARDS[kind] or has_own_hooks(layer):
        return None
    state = layer.__dict__
    parameters = state["_parameters"]
    bias = parameters.get("bias", False)
    if bias is not None and (type(bias) is not Parameter or not bias.is_cpu):
        return None
    if kind is QuantizedLinear:
        packed, format = state["_buffers"]["_packed"], _FORMAT_NUMBERS[state["format"]]
        is_plain = type(packed) is Tensor and packed.is_cpu
        return (packed, bias, format, (format, state["out_features"])) if is_plain else None
    weight = parameters.get("weight")
    if type(weight) is not Parameter or not weight.is_cpu or MARK not in state:
        return None
    return weight.t() if kind is Conv1D else weight, bias, -1, (kind, weight.shape)


@functools.lru_cache(maxsize=256)
def _stock(kind: type) -> Any:
    return stock if (stock := stock_class(kind)) in _STOCK_FORWARDS else None


def _site(
    served: Any, x: Tensor, layers: Sequence[Any], operands: list[Any], gated: bool
) -> _Site | None:
    backend = f"{served._contract.op}_cpu"
    weights = [
        o[0] if o[2] < 0 else layer.weight for layer, o in zip(layers, operands, strict=True)
    ]
    try:
        if empty_strided_cpu is None or any(
            served.select(x, weight) != backend for weight in weights
        ):
            return None
    except (TypeError, ValueError):  # as for a mix of float and quantized layers
        return None
    launches = getattr(served._router.candidates[backend].launcher, "launches", None)
    if not hasattr(launches, "project"):  # an outside backend that took this name
        return None
    shapes = [(*x.shape[:-1], weight.shape[0]) for weight in weights[: 1 if gated else None]]
    layouts = [(shape, torch.empty(shape, device="meta").stride(), x.dtype) for shape in shapes]
    return _Site(launches.project, tuple(layouts), backend)  # type: ignore[union-attr]
