"""Turning the copies of quantized layers that peft makes for `modules_to_save` into floats.

peft ties such a copy, or loads an adapter's trained floats into it, without unfreezing it first.
"""

import functools
import weakref

from torch.nn import Module, ModuleDict
from torch.nn.modules.module import register_module_module_registration_hook

_holders: "weakref.WeakSet[Module]" = weakref.WeakSet()


@functools.cache
def watch_for_copies() -> None:
    """peft has no hook of its own, and may be imported later."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: Module, name: str, child: Module | None) -> None:
    if name == "modules_to_save" and type(child) is ModuleDict:
        _holders.add(child)
    elif type(parent) is ModuleDict and parent in _holders and child is not None:
        for layer in child.modules():
            if hasattr(type(layer), "_to_floats"):
                layer._to_floats(requires_grad=False)  # type: ignore[operator]
