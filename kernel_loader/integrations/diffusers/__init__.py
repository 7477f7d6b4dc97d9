"""Kernels for the attention of diffusers models."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._sdpa.override import SdpaOverride, attention_of

__all__ = ["disable", "enable"]

_ATTRIBUTE = "_kernel_loader_forward"


def enable(model: Any, loader: KernelLoader | None = None) -> None:
    """Serve the attention of a model, or of each model of a pipeline, through the loader.

    `loader` chooses among the backends, as in `KernelLoader(disable=["*_xla"])`.
    """
    layers = [layer for root in _models(model) for layer in _attention_layers(root)]
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, has no attention layer")
    attention = attention_of(loader)
    disable(model)
    # Layer by layer, so that a checkpoint's recomputation is served too, and no other op is slowed.
    for layer in dict.fromkeys(layers):
        vars(layer)["forward"] = vars(layer)[_ATTRIBUTE] = _Forward(layer, attention)


def disable(model: Any) -> None:
    """Undo `enable`."""
    for root in _models(model):
        for layer in root.modules():
            if (forward := vars(layer).pop(_ATTRIBUTE, None)) is not None:
                forward.remove()


class _Forward:
    """A layer's forward, inside the override. Saved models name this class and its fields."""

    def __init__(self, layer: nn.Module, attention: Kernel | None) -> None:
        self.layer = layer
        self.attention = attention
        self.replaced = vars(layer).get("forward")  # such as another library's hook
        self.enabled = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.enabled:
            return self.__wrapped__(*args, **kwargs)
        with SdpaOverride(self.attention):
            return self.__wrapped__(*args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """Under this name, `inspect.signature` finds the layer's own parameters."""
        if self.replaced is not None:
            return self.replaced
        return functools.partial(type(self.layer).forward, self.layer)

    def remove(self) -> None:
        self.enabled = False  # a later hook may have wrapped it, and will go on calling it
        if vars(self.layer).get("forward") is self:
            del vars(self.layer)["forward"]
            if self.replaced is not None:
                vars(self.layer)["forward"] = self.replaced


def _models(model: Any) -> list[nn.Module]:
    if isinstance(model, nn.Module):
        return [model]
    if not isinstance(components := getattr(model, "components", None), dict):
        raise TypeError(f"model must be a torch module or a pipeline, not {type(model).__name__}")
    return [component for component in components.values() if isinstance(component, nn.Module)]


def _attention_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Those with a processor, and the innermost of any others that are named for attention."""
    if hasattr(module, "processor") and hasattr(module, "set_processor"):
        yield module
        return
    inner = [layer for child in module.children() for layer in _attention_layers(child)]
    yield from inner
    if not inner and "Attention" in type(module).__name__:
        yield module
