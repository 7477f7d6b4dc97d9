"""What a model's code does about attention. transformers declares none of this."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import transformers
from torch.nn import Module

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


def family_calls_interface(model: type) -> bool:
    return any(_INTERFACE in names for names in _namespaces(model))


def family_tests_for_sdpa(model: type) -> bool:
    """Whether something is done, or left undone, only for the attention that is named "sdpa"."""
    return any(
        "_attn_implementation" in code.co_names and "sdpa" in _constants(code)
        for names in _namespaces(model)
        for kind in list(names.values())
        if _is_layer(kind) and kind.__module__ == names["__name__"]
        for name, function in _methods(kind)
        if name != "__init__"
        for code in (function.__code__,)
    )


def layer_calls_interface(layer: Any) -> bool:
    return _calls_interface(layer.__class__)


@functools.cache
def _calls_interface(layer: type) -> bool:
    bases = (base for base in layer.__mro__ if _is_layer(base) and not _is_shared(base))
    return any(_INTERFACE in f.__code__.co_names for base in bases for _, f in _methods(base))


@functools.cache
def picks_layers_by_name(model: type) -> bool:
    """Whether building it looks the attention's name up in a table of classes, which lacks ours."""
    seen, waiting = {model}, [base for base in model.__mro__ if not _is_shared(base)]
    while waiting:
        init = dict(_methods(waiting.pop())).get("__init__")
        for used in map(init.__globals__.get, _names(init.__code__)) if init else ():
            if isinstance(used, dict) and _is_layer(used.get("eager")):
                return True
            inner_model = _is_layer(used) and issubclass(used, transformers.PreTrainedModel)
            if _is_layer(used) and not inner_model and used not in seen:
                seen.add(used)
                waiting.append(used)
    return False


def _is_layer(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Module)


def _is_shared(base: type) -> bool:
    return base in transformers.PreTrainedModel.__mro__


def _namespaces(model: type) -> list[dict[str, Any]]:
    """The globals of the files that define the model and its own bases."""
    files = {base.__module__ for base in model.__mro__ if not _is_shared(base)}
    files.discard(transformers.PreTrainedModel.__module__)
    return [vars(sys.modules[name]) for name in files if name in sys.modules]


def _methods(kind: type) -> Iterator[tuple[str, Any]]:
    for name, member in vars(kind).items():
        if isinstance(member, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(member)  # type: ignore[arg-type]
            if isinstance(function, FunctionType):
                yield name, function


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:  # comprehensions
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _constants(code: CodeType) -> Iterator[Any]:
    for constant in code.co_consts:
        yield from constant if isinstance(constant, tuple | frozenset) else (constant,)
