"""Layers of experts whose matrices are in blocks."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.integrations import moe

from kernel_loader._patching.quantizing.layers import to_blocks
from kernel_loader._stored import stored
from kernel_loader.extensions.core.indices import OutOfRange
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.integrations.transformers.experts.forward import (
    projections,
    run_together,
    stack_names,
)
from kernel_loader.integrations.transformers.experts.switch import is_experts, why_not_ours
from kernel_loader.nn._stacks import Stack, StackHolder, child_name


@stored
class QuantizedExperts(StackHolder):
    """Whatever the `experts_implementation`, since no other can read blocks."""

    def forward(self, *args: Any, **keywords: Any) -> Any:
        if keywords or len(args) != 3:
            args = _by_place(self._float_class, args, keywords)
        x, ids, weights = args
        up, down = projections(self)
        try:
            return run_together(self, up, down, x, ids, weights)
        except OutOfRange:  # in transformers, the id after the last names no expert
            idle: Tensor = ids == up.experts
            ids, weights = ids.masked_fill(idle, 0), weights.masked_fill(idle, 0)
            return run_together(self, up, down, x, ids, weights)


def why_not_stacked(layer: Module) -> str | None:
    return why_not_ours(layer) if is_experts(layer) else "it is no layer of experts that we know"


def stacks_of(layer: Any) -> dict[str, Stack]:
    """New stand-ins for the float matrices of a layer of experts. It does not change."""
    if not (is_experts(layer) and hasattr(layer, "has_gate") and hasattr(layer, "is_transposed")):
        return {}
    found = {name: layer._parameters.get(name) for name in stack_names(layer)}
    return {
        child_name(name): Stack(layer, name, layer.is_transposed, QuantizedExperts)
        for name, weight in found.items()
        if weight is not None and weight.dim() == 3
    }


def hold_blocks(layer: Any, weights: Mapping[str, QuantizedWeight], dtype: torch.dtype) -> None:
    """`weights` are (experts * outputs, inputs), by the names of the parameters they replace."""
    stacks = {name: Stack(layer, name, layer.is_transposed, QuantizedExperts) for name in weights}
    for name, stack in stacks.items():
        if weights[name].shape != (shape := (stack.out_features, stack.in_features)):
            raise ValueError(f"{name} has shape {tuple(weights[name].shape)}; it must be {shape}")
    for name, stack in stacks.items():
        to_blocks([stack], weights[name], dtype)


def _by_place(stock: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """A family's own code may name the arguments otherwise than transformers' shared code."""
    for function in (stock.forward, moe.batched_mm_experts_forward):
        with contextlib.suppress(TypeError):
            bound = inspect.signature(function).bind(None, *args, **keywords)
            if len(bound.args) == 4 and not bound.kwargs:
                return bound.args[1:]
    raise TypeError("quantized experts take hidden_states, top_k_index and top_k_weights")
