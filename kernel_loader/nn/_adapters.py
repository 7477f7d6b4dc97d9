"""Noticing what peft does with quantized layers.

It ties a copy for `modules_to_save`, or loads trained floats into it, without unfreezing it first,
so that copy becomes floats. And an adapter must learn when its layer does.
"""

import functools
import weakref

from torch.nn import Module, ModuleDict
from torch.nn.modules.module import register_module_module_registration_hook

_holders: "weakref.WeakSet[Module]" = weakref.WeakSet()


@functools.cache
def watch_for_adapters() -> None:
    """peft has no hook of its own, and may be imported later."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: Module, name: str, child: Module | None) -> None:
    if name == "modules_to_save" and type(child) is ModuleDict:
        _holders.add(child)
    elif name == "base_layer" and hasattr(type(child), "_to_floats"):
        child._note_adapter(parent)  # type: ignore[operator, union-attr]
    elif type(parent) is ModuleDict and parent in _holders and child is not None:
        for layer in child.modules():
            if hasattr(type(layer), "_to_floats"):
                layer._to_floats(requires_grad=False)  # type: ignore[operator]
