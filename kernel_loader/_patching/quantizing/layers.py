"""Turning float layers into quantized ones and back.

A layer's class is swapped, so its hooks, its bias and every reference to it stay.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module, Parameter
from transformers.pytorch_utils import Conv1D

from kernel_loader._patching.classes import unpatch_layer
from kernel_loader._patching.quantizing.embedding import embedding_class
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.nn import QuantizedLinear
from kernel_loader.nn._blocks import BlockLayer

NOT_QUANTIZED = "_kernel_loader_not_quantized"  # on a layer that stays in floats: the reason


def matrix_of(layer: Any) -> Any:
    """A float layer's weight as (outputs, inputs)."""
    return layer.weight.t() if isinstance(layer, Conv1D) else layer.weight


def layers_by_weight(model: Module) -> list[list[Module]]:
    """For each parameter that is some layer's `weight`, all the modules that hold it."""
    holders: dict[int, list[Module]] = {}
    weights = set()
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                holders.setdefault(id(parameter), []).append(module)
                if name == "weight":
                    weights.add(id(parameter))
    return [group for key, group in holders.items() if key in weights]


def to_blocks(layers: Sequence[Any], weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """Drop the float weight that the layers share, and put them on `weight`."""
    tied = list(layers)
    for layer in layers:
        unpatch_layer(layer)
        stock: Any = type(layer)
        state = vars(layer)
        del layer._parameters["weight"]
        for name in ("forward", NOT_QUANTIZED):
            state.pop(name, None)
        if isinstance(layer, torch.nn.Embedding):
            layer.__class__ = embedding_class(stock)
        else:
            layer.__class__ = QuantizedLinear
            layer.out_features, layer.in_features = weight.shape
            state["_float_class"] = stock
        # transformers would otherwise take the layer for a new one, and draw its weight.
        state.update(_dtype=dtype, _is_hf_initialized=True)
        if len(tied) > 1:
            state["_tied"] = tied
        layer._hold(weight)


def to_floats(model: Module) -> None:
    has_adapters = hasattr(model, "peft_config")  # under which the base stays frozen
    layer: Any
    for layer in model.modules():
        if isinstance(layer, BlockLayer):
            values = layer._blocks().dequantize().to(layer._dtype)
            if getattr(layer, "_float_class", None) is Conv1D:
                values = values.t().contiguous()
            weight = Parameter(values, requires_grad=not has_adapters)
            for tied in layer._tied or [layer]:
                _restore(tied, weight)
        vars(layer).pop(NOT_QUANTIZED, None)
    for layer in model.modules():
        # An adapter that was put on the quantized layer must now merge into a transposed weight.
        if hasattr(layer, "fan_in_fan_out") and isinstance(_base_layer(layer), Conv1D):
            layer.fan_in_fan_out = True


def _base_layer(layer: Module) -> Module | None:
    return layer._modules.get("base_layer")


def _restore(layer: Any, weight: Parameter) -> None:
    layer.__class__ = getattr(layer, "_float_class", torch.nn.Linear)
    for name in ("format", "_dtype", "_tied", "_float_class"):
        vars(layer).pop(name, None)
    del layer._packed, layer.weight
    layer._parameters = {"weight": weight, **layer._parameters}
