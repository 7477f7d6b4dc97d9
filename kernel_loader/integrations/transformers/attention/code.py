"""What a model's code does about attention. transformers declares none of this."""

import dis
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


@functools.cache
def drops_keywords(model: type) -> bool:
    """Whether a keyword of its call may stop short of the attention, in any model of its family."""
    layers = [
        kind
        for names in _namespaces(model)
        for kind in list(names.values())
        if _is_layer(kind) and kind.__module__ == names["__name__"]
    ]
    methods = {kind: dict(_methods(kind)) for kind in layers}
    on_the_way = {
        kind
        for kind in layers
        if _calls_interface(kind) or issubclass(kind, transformers.PreTrainedModel)
    }
    inits = {kind: each["__init__"] for kind, each in methods.items() if "__init__" in each}
    built = {kind: set(_names(init.__code__)) for kind, init in inits.items()}
    while True:
        names = {kind.__name__ for kind in on_the_way}
        holders = {kind for kind, used in built.items() if used & names} - on_the_way
        if not holders:
            break
        on_the_way |= holders
    forwards = (methods[kind].get("forward") for kind in on_the_way)
    return any(_keeps_keywords_back(forward.__code__) for forward in forwards if forward)


def _keeps_keywords_back(code: CodeType) -> bool:
    named = code.co_argcount + code.co_kwonlyargcount
    if not code.co_flags & inspect.CO_VARKEYWORDS:
        return True
    if "output_attentions" in (*code.co_varnames[:named], *code.co_consts):
        return True
    others = code.co_varnames[named + bool(code.co_flags & inspect.CO_VARARGS)]
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD" in step.opname)
    return not any(others in (name if isinstance(name, tuple) else (name,)) for name in loads)


@functools.cache
def eager_attention_of(layer: type) -> tuple[str, str] | None:
    """The module and the name of the function that the layer calls under "eager"."""
    for base in filter(_is_layer, layer.__mro__):
        for _, method in _methods(base):
            used, scope = method.__code__.co_names, method.__globals__
            for name in used if _INTERFACE in used else ():
                if "eager" in name and callable(scope.get(name)):
                    return scope["__name__"], name
    return None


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
