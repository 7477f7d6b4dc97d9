"""Functions written at run time, as dataclasses does, where a loop would double a call's cost."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Function = Callable[..., Any]

MISS = object()  # what such a function returns for a call that it was not written for


class Constants(dict[str, Any]):
    """The values that a function's text stands for, as `define` takes them."""

    def __init__(self) -> None:
        super().__init__(MISS=MISS)
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self)}")
        self[name] = value
        return name


def define(name: str, parameters: str, body: Iterable[str], /, **known: Any) -> Function:
    """`def name(parameters): body`, in which the keywords of `known` stand for their values.

    The text must be made of identifiers alone: values go in `known`.
    """
    lines = [
        f"def make({', '.join(known)}):",
        f"    def {name}({parameters}):",
        *(f"        {line}" for line in body),
        f"    return {name}",
    ]
    function: Function = _compiled("\n".join(lines))(**known)
    function.__qualname__ = name
    return function


def arguments_for(function: Function, given: Mapping[str, str]) -> str:
    """The text of these named arguments; by place as far as possible, which Python does faster."""
    named, placed = dict(given), []
    for name in _places(function):
        if name not in named:
            break
        placed.append(named.pop(name))
    return ", ".join([*placed, *(f"{name}={text}" for name, text in named.items())])


def _places(function: Function) -> tuple[str, ...]:
    plain = getattr(function, "__func__", function)
    if not inspect.isfunction(plain):
        return ()
    return plain.__code__.co_varnames[plain is not function : plain.__code__.co_argcount]


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> Function:
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<kernel-loader>", "exec"), scope)
    make: Function = scope["make"]
    return make
