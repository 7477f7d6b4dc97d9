"""Kernels for the attention of diffusers models. `kernel_loader.patch` includes this."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._patching.classes import route_attention, unpatch_layer
from kernel_loader._patching.libraries import models_of
from kernel_loader._patching.routing import ATTENTION
from kernel_loader._sdpa.override import attention_of
from kernel_loader._stored import __getattr__  # noqa: F401  pickles name this module
from kernel_loader.integrations.diffusers.rules import has_processor

with contextlib.suppress(ImportError):  # the import lets `from_pretrained` read quantized models
    from kernel_loader.integrations.diffusers import quantized  # noqa: F401

__all__ = ["disable", "enable"]


def enable(model: Any, loader: KernelLoader | None = None) -> None:
    """Serve the attention of a model, or of each model of a pipeline, through the loader.

    `loader` chooses among the backends, as in `KernelLoader(disable=["*_xla"])`.
    """
    layers = [layer for root in models_of(model).values() for layer in _attention_layers(root)]
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, has no attention layer")
    attention = attention_of(loader)
    for layer in layers:
        route_attention(layer, attention)


def disable(model: Any) -> None:
    """Undo `enable`."""
    for root in models_of(model).values():
        for layer in root.modules():
            if ATTENTION in vars(layer):
                unpatch_layer(layer)


def _attention_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Those with a processor, and the innermost of any others that are named for attention."""
    if has_processor(module):
        yield module
        return
    inner = [layer for child in module.children() for layer in _attention_layers(child)]
    yield from inner
    if not inner and "Attention" in type(module).__name__:
        yield module
