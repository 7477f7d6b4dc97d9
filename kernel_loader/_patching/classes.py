"""A layer is patched by swapping its class for a subclass, and marking the instance.

The swap keeps its parameters, hooks and name. Unlike a `forward` set on the instance, it also
survives `train()`, at which the `kernels` package resets those. The mark is for wrappers that
hold on to that class or its `forward`: without it, they too reach the stock code.
"""

import functools
import inspect
from types import FunctionType
from typing import Any

from torch.compiler import is_compiling
from torch.jit import ScriptModule
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

from kernel_loader import nn
from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._patching.libraries import Forward, Replacement, imported_rules, rules_of_class
from kernel_loader._patching.products import MARK, stock_class
from kernel_loader._patching.recording.formulas import may_be_norm
from kernel_loader._patching.recording.programs import STOCK, run_recorded, usual_program
from kernel_loader._patching.recording.record import code_class
from kernel_loader._patching.replacements import is_parametrized, replacement_for
from kernel_loader._patching.routing import (
    ATTENTION,
    HOLDS_SDPA,
    holds_sdpa,
    names_sdpa,
    rebind,
    routed_forward,
)
from kernel_loader._replay.snapshot import REPLAY
from kernel_loader._sdpa.override import SdpaOverride
from kernel_loader._stored import stored
from kernel_loader.nn._blocks import BlockLayer
from kernel_loader.nn._stacks import StackHolder

# What parametrizations and FSDP put in the subclasses that they make, besides properties.
_WRAPPER_MEMBERS = {"__module__", "__doc__", "__deepcopy__", "__getstate__", "__slotnames__"}
_OURS = (nn.Linear.forward, nn.LayerNorm.forward, nn.RMSNorm.forward)


def patch_layer(module: Module) -> None:
    """If anything of it can run on our ops. Its children must have had their turn."""
    stock = code_class(module)
    is_patched = hasattr(type(module), "_patched_class")
    if not is_patched and not may_swap(module):
        return
    if replacement_for(stock) is not None:
        _mark(module)
    elif names_sdpa(stock) or _holds_sdpa(module):
        route_attention(module, vars(module).get(ATTENTION))
    elif is_patched or (
        (program := usual_program(module)) and (program.fusions or may_be_norm(program.tape))
    ):
        _mark(module)


def route_attention(module: Module, attention: Kernel | None) -> None:
    """Patches the layer, with its calls of torch's SDPA on this kernel, or on the default."""
    if _mark(module):
        vars(module)[ATTENTION] = attention
        if _holds_sdpa(module):
            vars(module)[HOLDS_SDPA] = True


def patch_for_replay(module: Module) -> bool:
    return (hasattr(type(module), "_patched_class") or may_swap(module)) and _mark(module)


def unpatch_layer(module: Module) -> None:
    if patched := getattr(type(module), "_patched_class", None):
        module.__class__ = _without_patch(type(module))
        rebind(module, patched.forward, patched._stock_class.forward)
    for name in (MARK, ATTENTION, HOLDS_SDPA):
        vars(module).pop(name, None)


@stored
def new_patched_layer(stock: Any) -> Module:
    """Pickles of patched models refer to this function by name."""
    for rules in imported_rules():
        rules.before_unpickling()
    layer: Module = stock.__new__(stock)
    _mark(layer)
    return layer


def may_swap(module: Module) -> bool:
    """Not if another tool goes by the class, as those do that make one, or make its instances."""
    kind: Any = type(module)
    if isinstance(module, BlockLayer | StackHolder | LazyModuleMixin | ScriptModule):
        return False
    if is_parametrized(module) or kind.forward is Module.forward or kind.forward in _OURS:
        return False
    if any(getattr(kind, n) is not getattr(Module, n) for n in ("__new__", "__reduce__")):
        return False
    names = {*getattr(getattr(kind.forward, "__code__", None), "co_names", ())}
    if "super" in names and names & {"type", "__class__"}:  # in a subclass it would never return
        return False
    return not any(rules.keeps_class(module) for rules in rules_of_class(kind))


def _holds_sdpa(module: Module) -> bool:
    stock = code_class(module)
    return holds_sdpa(module, stock) or any(r.calls_sdpa(module) for r in rules_of_class(stock))


def _mark(module: Module) -> bool:
    stock: Any = type(module)
    if not hasattr(stock, "_patched_class"):
        if (patched := _patched_class(stock)) is None:
            return False
        module.__class__ = patched
        rebind(module, stock.forward, patched.forward)
    vars(module)[MARK] = True
    return True


@functools.cache
def _patched_class(stock: Any) -> Any:
    """It keeps the names, by which libraries find layers, and note their classes in files."""
    ours = replacement_for(stock)
    members = {
        "forward": _switching(stock, ours or _recorded(stock)),
        REPLAY: None,
        "_stock_class": stock,
        "_is_recorded": ours is None,
        ATTENTION: False,
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__reduce_ex__": _reduce,
    }
    if ours is None:
        members["__call__"] = _calling(stock)
    try:
        patched: Any = type(stock.__name__, (stock,), members)
    except Exception:  # its `__init_subclass__` refuses
        return None
    patched._patched_class = patched
    return patched


def _recorded(stock: Any) -> Replacement:
    routed = _with_own_code(routed_forward(stock))

    def forward(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if (out := run_recorded(self, args, keywords)) is not STOCK:
            return out
        if self._kernel_loader_attention is False:
            return stock.forward(self, *args, **keywords)
        return routed(self, *args, **keywords)

    return Replacement(_with_own_code(forward), "", True)


def _calling(stock: Any) -> Forward:
    """A wrapper from before the patch holds the stock `forward`, whose attention is ours too."""

    def call(self: Any, /, *args: Any, **keywords: Any) -> Any:
        attention: Any = getattr(self, ATTENTION, False)  # a bound call may outlive the patch
        if attention is False or is_compiling() or "forward" not in vars(self):
            return stock.__call__(self, *args, **keywords)
        with SdpaOverride(attention):
            return stock.__call__(self, *args, **keywords)

    return _with_own_code(call)


def _with_own_code(function: Forward) -> Forward:
    """torch.compile limits the graphs of each code object, so classes must not share one."""
    function.__code__ = function.__code__.replace()
    return function


def _switching(stock: Any, replacement: Replacement) -> Forward:
    """Runs `ours` on a marked layer, unless the stock class has since got another `forward`."""
    recognised, mark = stock.forward, MARK
    ours, takes_any = replacement.forward, replacement.takes_any

    def forward(self: Any, /, *args: Any, **keywords: Any) -> Any:  # bound, it pickles by this name
        if getattr(self, mark, False) and stock.forward is recognised:
            if takes_any:
                if self._kernel_loader_replay is None:
                    return ours(self, *args, **keywords)
                return self._kernel_loader_replay.call(self, ours, args, keywords)
            if len(args) == 1 and not keywords:
                return ours(self, args[0])
            if not args and len(keywords) == 1 and name in keywords:
                return ours(self, keywords[name])
        return stock.forward(self, *args, **keywords)

    name = None if takes_any else [*inspect.signature(recognised).parameters][-1]
    code = _with_own_code(forward).__code__
    # Tracers read the stock signature, and TorchScript its source, which needs the stock globals.
    scope = getattr(recognised, "__globals__", globals())
    switching = FunctionType(code, scope, closure=forward.__closure__)
    vars(switching).update(getattr(recognised, "__dict__", {}))
    switching.__module__ = __name__
    switching.__wrapped__ = recognised  # type: ignore[attr-defined]
    return switching


def _reduce(layer: Any, protocol: int) -> Any:
    stock = stock_class(type(layer))
    if stock is type(layer):  # a wrapper's subclass, which must not be lost
        return layer._stock_class.__reduce_ex__(layer, protocol)
    if MARK in vars(layer):
        if isinstance(state := layer.__getstate__(), dict):
            state = {name: value for name, value in state.items() if name != MARK}
        return new_patched_layer, (stock,), state
    return object.__new__, (stock,), layer.__getstate__()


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
