"""A function's globals: which it reads, and running it with some of them replaced."""

import dis
import itertools
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")


class _Scope(dict[str, Any]):
    """A module's globals as they stand at each use, but for those that are set here."""

    def __init__(self, module: dict[str, Any], replaced: dict[str, Any]) -> None:
        super().__init__({name: module.get(name) for name in ("__builtins__", "__name__")})
        self.update(replaced)
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def with_globals(function: Any, replaced: dict[str, Any]) -> FunctionType:
    """The function must set no global."""
    scope = _Scope(function.__globals__, replaced)
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def global_chains(steps: Sequence[dis.Instruction]) -> Iterator[tuple[str, ...]]:
    """Each global that the code reads, with the attributes that it then takes from it."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL":
            reads = itertools.takewhile(lambda s: s.opname in ATTRIBUTE_READS, steps[place + 1 :])
            yield (step.argval, *(read.argval for read in reads))
