"""Layers that call torch's SDPA themselves: finding them, and which kernel serves each."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from kernel_loader._sdpa.function import TORCH_SDPA, attend

# On a layer whose calls of SDPA are ours: its kernel, or None for the default. Pickles hold it.
ATTENTION = "_kernel_loader_attention"
_NAMES = frozenset(("scaled_dot_product_attention", "multi_head_attention_forward"))
_DEPTH = 4


def attend_for(layer: Module, /, *args: Any, **keywords: Any) -> Tensor:
    return attend(layer.__dict__.get(ATTENTION), *args, **keywords)


def may_call_sdpa(layer: Module, stock: type) -> bool:
    """From its `forward`, through its methods, the functions that it names and those it holds."""
    held = (value for value in vars(layer).values() if callable(value))
    return _class_may_call(stock) or _reaches(held, stock)


@functools.lru_cache(maxsize=1024)
def _class_may_call(stock: type) -> bool:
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
            names = set(_names(function.__code__))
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


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
