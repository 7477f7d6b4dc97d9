"""Turning float layers into quantized ones and back.

A layer's class is swapped, so its hooks, its bias and every reference to it stay.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn import Embedding, Linear, Module
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from kernel_loader import nn
from kernel_loader._patching.classes import unpatch_layer
from kernel_loader._patching.quantizing.embedding import embedding_class
from kernel_loader._patching.quantizing.rules import is_plain_linear
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.nn._attention import ProjectedAttention, drop_projections
from kernel_loader.nn._blocks import BlockLayer, is_transposed
from kernel_loader.nn._stacks import QuantizedStack, Stack
from kernel_loader.nn._subclasses import subclass_on

NOT_QUANTIZED = "_kernel_loader_not_quantized"  # on a layer that stays in floats: the reason


def matrix_of(layer: Any) -> Any:
    """A float layer's weight as (outputs, inputs)."""
    if isinstance(layer, Stack):
        return layer.matrix()
    return layer.weight.t() if is_transposed(type(layer)) else layer.weight


def sizes_of(layer: Any) -> tuple[int, int]:
    """Those of `matrix_of`, which may copy."""
    if isinstance(layer, Stack):
        return layer.out_features, layer.in_features
    outputs, inputs = matrix_of(layer).shape
    return outputs, inputs


def linear_class(stock: type) -> Any:
    if stock in (Linear, NonDynamicallyQuantizableLinear, nn.Linear) or is_plain_linear(stock):
        return nn.QuantizedLinear
    return subclass_on(nn.QuantizedLinear, stock)


def formats_of(model: Module) -> dict[str, str]:
    layers = model.named_modules(remove_duplicate=False)
    return {name: layer.format for name, layer in layers if isinstance(layer, BlockLayer)}


def layers_by_weight(modules: Iterable[Module]) -> list[list[Module]]:
    """For each parameter that is some float layer's `weight`, all the modules that hold it."""
    holders: dict[int, list[Module]] = {}
    weights = set()
    for module in modules:
        for name, parameter in module._parameters.items():
            if parameter is not None:
                holders.setdefault(id(parameter), []).append(module)
                if name == "weight" and not isinstance(module, BlockLayer):
                    weights.add(id(parameter))
    return [group for key, group in holders.items() if key in weights]


def to_blocks(layers: Sequence[Any], weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """Drop the float weight that the layers share, and put them on `weight`."""
    tied = list(layers)
    for layer in layers:
        unpatch_layer(layer)
        stock, state = type(layer), vars(layer)
        del layer._parameters["weight"]
        for name in ("forward", NOT_QUANTIZED):
            state.pop(name, None)
        if isinstance(layer, Embedding):
            layer.__class__ = embedding_class(stock)
        elif isinstance(layer, Stack):
            unpatch_layer(layer.holder)
            vars(layer.holder).pop(NOT_QUANTIZED, None)
            layer.take_place()
            layer.__class__ = QuantizedStack
        else:
            layer.__class__ = linear_class(stock)
            layer.out_features, layer.in_features = weight.shape
        state.update(_float_class=stock, _dtype=dtype)
        if len(tied) > 1:
            state["_tied"] = tied
    layers[0]._hold(weight)


def to_floats(model: Module) -> None:
    has_adapters = hasattr(model, "peft_config")  # under which the base stays frozen
    layer: Any
    for layer in model.modules():
        if isinstance(base := layer._modules.get("base_layer"), BlockLayer):
            base._note_adapter(layer)  # which a pickle of 0.1.0 does not hold
        if isinstance(layer, BlockLayer):
            layer._to_floats(requires_grad=not has_adapters)
        vars(layer).pop(NOT_QUANTIZED, None)
    for layer in [*model.modules()]:
        if isinstance(layer, ProjectedAttention):
            unpatch_layer(layer)
            drop_projections(layer)
