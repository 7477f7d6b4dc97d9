"""Layers that call torch's SDPA themselves: finding them, and which kernel serves each.

A layer that can be recorded, or whose `forward` makes the call itself, gets our function in its
place. Any other runs inside `override_sdpa`, which costs a Python call for each torch call in it.
"""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.ops import kernel
from kernel_loader._patching.libraries import Forward
from kernel_loader._patching.scope import global_chains, with_globals
from kernel_loader._sdpa.function import TORCH_SDPA, attend
from kernel_loader._sdpa.override import SdpaOverride

# On a layer whose calls of SDPA are ours: its kernel, or None for the default. Pickles hold it.
ATTENTION = "_kernel_loader_attention"
HOLDS_SDPA = "_kernel_loader_holds_sdpa"  # on one that may call it through a function that it holds
_NAMES = frozenset(("scaled_dot_product_attention", "multi_head_attention_forward"))
BOUND_FORWARDS = ("forward", "_old_forward")  # where accelerate and `kernels` keep the method
_DEPTH = 4


def attend_for(layer: Module, /, *args: Any, **keywords: Any) -> Tensor:
    return attend(layer.__dict__.get(ATTENTION), *args, **keywords)


def kernel_of(layer: Module) -> Kernel:
    return layer.__dict__.get(ATTENTION) or kernel("flash_attention")


def names_holding(layer: Module, forward: Forward) -> list[str]:
    """The attributes in which the instance keeps this `forward`, bound to itself."""
    method = MethodType(forward, layer)
    return [name for name in BOUND_FORWARDS if vars(layer).get(name) == method]


def rebind(layer: Module, old: Forward, new: Forward) -> None:
    """For a layer whose class is swapped."""
    vars(layer).update(dict.fromkeys(names_holding(layer, old), MethodType(new, layer)))


def routed_forward(stock: Any) -> Forward:
    """The stock `forward`, with its calls of SDPA on the layer's kernel.

    A function mode costs each torch call a call of Python. So where `forward` itself makes all the
    calls, it gets our function under the names that it uses.
    """
    direct = _with_our_sdpa(stock) if names_sdpa(stock) else None

    def forward(self: Any, /, *args: Any, **keywords: Any) -> Any:
        attention = self._kernel_loader_attention
        if direct and attention is None and not (is_compiling() or HOLDS_SDPA in vars(self)):
            return direct(self, *args, **keywords)
        with SdpaOverride(attention):
            return stock.forward(self, *args, **keywords)

    return forward


def holds_sdpa(layer: Module, stock: type) -> bool:
    state = vars(layer)
    return _reaches((state[n] for n in state.keys() - BOUND_FORWARDS if callable(state[n])), stock)


def _with_our_sdpa(stock: Any) -> Forward | None:
    function = stock.forward
    if not _is_foreign(function) or "__wrapped__" in vars(function):
        return None
    codes, module = [*_codes(function.__code__)], function.__globals__
    names = {name for code in codes for name in code.co_names}
    others = (*_methods(stock, names), *_named(function, names))
    if _reaches((each for each in others if each is not TORCH_SDPA), stock):
        return None
    steps = [step for code in codes for step in dis.get_instructions(code)]
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME") for step in steps):
        return None
    chains = [*global_chains(steps)]
    calls = [chain for chain in chains if _resolved(module, chain) is TORCH_SDPA]
    mentions = sum(step.argval in _NAMES for step in steps if isinstance(step.argval, str))
    roots = {chain[0] for chain in calls}
    is_handed_on = any(
        chain[0] == "globals"
        or (chain[0] in roots and isinstance(_resolved(module, chain), ModuleType))
        for chain in chains
    )
    if not calls or is_handed_on or mentions != sum(chain[-1] in _NAMES for chain in calls):
        return None
    return with_globals(function, _replaced(module.get, calls))


def _resolved(module: dict[str, Any], chain: tuple[str, ...]) -> Any:
    value = module.get(chain[0])
    for name in chain[1:]:
        value = vars(value).get(name) if isinstance(value, ModuleType) else None
    return value


def _replaced(lookup: Callable[[str], Any], chains: list[tuple[str, ...]]) -> dict[str, Any]:
    """What stands for the first name of each chain, so that it ends in our function."""
    found: dict[str, Any] = {}
    for name in {chain[0] for chain in chains}:
        if rest := [chain[1:] for chain in chains if chain[0] == name and chain[1:]]:
            # A module looks up in its `__getattr__` what it does not have itself.
            real, found[name] = lookup(name), ModuleType(name)
            vars(found[name]).update(_replaced(vars(real).get, rest))
            vars(found[name])["__getattr__"] = functools.partial(getattr, real)
        else:
            found[name] = functools.partial(_sdpa_unless_replaced, lookup, name)
    return found


def _sdpa_unless_replaced(lookup: Any, name: str, /, *args: Any, **keywords: Any) -> Any:
    if (function := lookup(name)) is TORCH_SDPA:
        return attend(None, *args, **keywords)
    return function(*args, **keywords)


@functools.lru_cache(maxsize=1024)
def names_sdpa(stock: type) -> bool:
    """In its `forward`, or in the methods and functions which that names."""
    return _reaches(_methods(stock, ("forward",)), stock)


def _reaches(values: Iterable[Any], kind: type) -> bool:
    seen: set[int] = set()
    waiting = [(value, kind) for value in values]
    for _ in range(_DEPTH):
        found: list[tuple[Any, type]] = []
        for value, owner in waiting:
            function, owner = _function_of(value, owner)
            if function is TORCH_SDPA:
                return True
            if not _is_foreign(function) or id(function) in seen:
                continue
            seen.add(id(function))
            names = {name for code in _codes(function.__code__) for name in code.co_names}
            if not _NAMES.isdisjoint(names):
                return True
            found += [(each, owner) for each in (*_methods(owner, names), *_named(function, names))]
        waiting = found
    return any(value is TORCH_SDPA for value, _ in waiting)


def _function_of(value: Any, owner: type) -> tuple[Any, type]:
    while isinstance(value, functools.partial):
        value = value.func
    if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        value = value.__func__
    is_object = not (inspect.isroutine(value) or isinstance(value, type | Module))
    if is_object and isinstance(
        call := inspect.getattr_static(value, "__call__", None), FunctionType
    ):
        value, owner = call, type(value)
    while isinstance(value, FunctionType) and "__wrapped__" in vars(value):
        value = value.__wrapped__  # type: ignore[attr-defined]
    return value, owner


def _is_foreign(function: Any) -> bool:
    if not isinstance(function, FunctionType):
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package not in ("torch", "kernel_loader") and package not in sys.stdlib_module_names


def _methods(kind: type, names: Iterable[str]) -> list[Any]:
    return [vars(base)[name] for name in names for base in kind.__mro__ if name in vars(base)]


def _named(function: FunctionType, names: set[str]) -> Iterator[Any]:
    """Its globals, what it takes from modules among them, and its closure."""
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        is_module = isinstance(value, ModuleType)
        yield from (vars(value).get(name) for name in names) if is_module else (value,)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)
