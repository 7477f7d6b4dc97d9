"""Layers that compute in float32 within a narrower model, as T5's `wo` must in float16."""

import re
from typing import Any

import torch
from torch import Tensor

from kernel_loader._stored import stored
from kernel_loader.nn import QuantizedLinear


def widen_before_loading(model: Any) -> None:
    """transformers widens them as it loads floats, and so would miss blocks."""
    for name, weight in model.named_parameters():
        globs = model._get_dtype_plan(weight.dtype)
        if any(re.search(glob.replace("*", ".*"), name) for glob in globs):
            weight.data = weight.data.float()


def widen_inputs(model: Any) -> None:
    """T5 does so only if the weight is a tensor, which it is not under `torch.compile`."""
    for layer in model.modules() if model.dtype is torch.float16 else ():
        was_swapped = isinstance(layer, QuantizedLinear) and "_float_class" in vars(layer)
        is_wide = was_swapped and layer._dtype is torch.float32
        if is_wide and cast_input not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(cast_input)


@stored
def cast_input(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    dtype = layer._dtype if isinstance(layer, QuantizedLinear) else layer.weight.dtype
    return tuple(x.to(dtype) if isinstance(x, Tensor) else x for x in args)
