"""A layer is patched by swapping its class for a subclass, and marking the instance.

The swap keeps its parameters, hooks and name. Unlike a `forward` set on the instance, it also
survives `train()`, at which the `kernels` package resets those. The mark is for wrappers that
hold on to that class or its `forward`: without it, they too reach the stock code.
"""

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from torch.nn import Module

from kernel_loader._patching.products import MARK, stock_class
from kernel_loader._patching.replacements import (
    Forward,
    Replacement,
    replacement_for,
)
from kernel_loader._stored import stored
from kernel_loader.integrations.transformers.parts import register

_BOUND_FORWARDS = ("forward", "_old_forward")  # where accelerate and `kernels` keep the method
# What parametrizations and FSDP put in the subclasses that they make, besides properties.
_WRAPPER_MEMBERS = {"__module__", "__doc__", "__deepcopy__", "__getstate__", "__slotnames__"}


def patch_layer(module: Module) -> None:
    stock: Any = type(module)
    if patched := _patched_class(stock):
        module.__class__ = patched
        _rebind(module, stock.forward, patched.forward)
    if hasattr(type(module), "_patched_class"):
        vars(module)[MARK] = True


def unpatch_layer(module: Module) -> None:
    if patched := getattr(type(module), "_patched_class", None):
        module.__class__ = _without_patch(type(module))
        _rebind(module, patched.forward, patched._stock_class.forward)
    vars(module).pop(MARK, None)


@stored
def new_patched_layer(stock: Any) -> Module:
    register()
    layer: Module = stock.__new__(stock)
    patch_layer(layer)
    return layer


@functools.cache
def _patched_class(stock: Any) -> Any:
    """It keeps the name, by which transformers and accelerate find layers."""
    ours = None if hasattr(stock, "_patched_class") else replacement_for(stock)
    if ours is None:
        return None
    members = {
        "forward": _switching(stock, ours),
        "_stock_class": stock,
        "__module__": __name__,
        "__reduce_ex__": _reduce,
    }
    patched: Any = type(stock.__name__, (stock,), members)
    patched._patched_class = patched
    return patched


def _switching(stock: Any, replacement: Replacement) -> Forward:
    """Runs `ours` on a marked layer, unless the stock class has since got another `forward`."""
    recognised, mark = stock.forward, MARK
    ours, _, takes_any = replacement

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:  # bound, it pickles by this name
        if getattr(self, mark, False) and stock.forward is recognised:
            if takes_any:
                return ours(self, *args, **keywords)
            if len(args) == 1 and not keywords:
                return ours(self, args[0])
            if not args and len(keywords) == 1 and name in keywords:
                return ours(self, keywords[name])
        return stock.forward(self, *args, **keywords)

    name = [*inspect.signature(recognised).parameters][-1]  # families name it differently
    code = forward.__code__.replace()  # torch.compile limits graphs per code object
    # Tracers read the stock signature, and TorchScript its source, which needs the stock globals.
    scope = getattr(recognised, "__globals__", globals())
    switching = FunctionType(code, scope, closure=forward.__closure__)
    switching.__module__ = __name__
    switching.__wrapped__ = recognised  # type: ignore[attr-defined]
    return switching


def _reduce(layer: Any, protocol: int) -> Any:
    stock = stock_class(type(layer))
    if stock is type(layer):  # a wrapper's subclass, which must not be lost
        return layer._stock_class.__reduce_ex__(layer, protocol)
    if MARK in vars(layer):
        state = {name: value for name, value in layer.__getstate__().items() if name != MARK}
        return new_patched_layer, (stock,), state
    return object.__new__, (stock,), layer.__getstate__()


def _rebind(module: Module, old: Forward, new: Forward) -> None:
    state = vars(module)
    for name in _BOUND_FORWARDS:
        if state.get(name) == MethodType(old, module):
            state[name] = MethodType(new, module)


def _without_patch(kind: Any) -> Any:
    """A wrapper's subclass is made anew, since copies of the layer may share it.

    One with methods of its own is kept: their `super()` is tied to it.
    """
    if not hasattr(kind, "_patched_class") or stock_class(kind) is not kind:
        return stock_class(kind)
    members = dict(vars(kind))
    if not all(n in _WRAPPER_MEMBERS or isinstance(m, property) for n, m in members.items()):
        return kind
    bases = tuple(map(_without_patch, kind.__bases__))
    return kind if bases == kind.__bases__ else type(kind)(kind.__name__, bases, members)
