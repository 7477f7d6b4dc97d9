"""`describe`: each kind of layer in a model, and what runs it."""

from collections import Counter
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from kernel_loader._dispatch.text import columns
from kernel_loader._patching.patch import module_of
from kernel_loader._patching.products import MARK, stock_class
from kernel_loader._patching.quantizing.layers import NOT_QUANTIZED
from kernel_loader._patching.replacements import causal_lm_loss, replacement_for
from kernel_loader.integrations.transformers.parts import (
    attention_status,
    experts_status,
    loss_status,
)
from kernel_loader.nn import QuantizedLinear
from kernel_loader.nn._blocks import BlockLayer
from kernel_loader.nn._fit import is_plain

_BOUND_FORWARDS = ("forward", "_old_forward")  # accelerate's hooks end in the second


class Description(str):
    """A table, which a notebook shows as one too."""

    def __repr__(self) -> str:
        return str(self)


def describe(model: Any) -> str:
    """A table of each kind of layer: the ops that it runs on, or why it was left alone."""
    root = module_of(model)
    found = Counter((type(layer).__name__, s) for layer in root.modules() if (s := _status(layer)))
    rows = [[name, str(count), status] for (name, status), count in found.items()]
    if any(vars(layer).get("_loss_function") is causal_lm_loss for layer in root.modules()):
        rows.append(["the loss", "1", loss_status(root) or "cross_entropy"])
    elif status := loss_status(root):
        rows.append(["the loss", "1", status])
    return Description("\n".join(columns([["layer", "count", "runs on"], *rows], left=3)))


def _status(layer: Module) -> str | None:
    """None for one that only holds others."""
    if isinstance(layer, PreTrainedModel):
        return None
    if isinstance(layer, QuantizedLinear):
        return f"quantized_linear, in {layer.format}"
    if isinstance(layer, BlockLayer):
        return f"rows of blocks in {layer.format}"
    parts = [experts_status(layer) or _own_ops(layer), attention_status(layer)]
    if reason := vars(layer).get(NOT_QUANTIZED):
        parts.append(f"not quantized: {reason}")
    if not any(parts) and (layer._parameters or not layer._modules):
        return "left alone: we have no kernel for what it computes"
    return "; ".join(filter(None, parts)) or None


def _own_ops(layer: Module) -> str | None:
    state = vars(layer)
    kind: Any = getattr(type(layer), "_stock_class", type(layer))
    if (replacement := replacement_for(kind)) is None:
        bases = (
            base
            for base in kind.__mro__[1:-1]
            if issubclass(base, Module) and replacement_for(stock_class(base))
        )
        base = next(bases, None)
        if base is None:
            return None
        return f"left alone: a subclass of {base.__name__} may compute something else"
    if MARK not in state:
        return "left alone: the model is not patched, or this layer was added later"
    own = next((state[name] for name in _BOUND_FORWARDS[::-1] if name in state), None)
    if own is not None and getattr(own, "__func__", None) is not type(layer).forward:
        return "left alone: its forward was replaced"
    weights = [weight for weight in layer._parameters.values() if weight is not None]
    if not all(map(is_plain, weights)):
        return "left alone: its weights are not plain tensors"
    if any(weight.dtype is torch.float64 for weight in weights):
        return f"{replacement.ops}, by the reference in float64"
    return replacement.ops
