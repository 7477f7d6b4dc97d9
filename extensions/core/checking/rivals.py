"""Turning a plain-torch formula into the rivals of a `Benchmark`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def eager_and_compiled(formula: Function) -> dict[str, Function]:
    def compiled(**arguments: Any) -> Function:
        return functools.partial(torch.compile(formula, dynamic=False), **arguments)

    return eager_only(formula) | {"compiled": compiled}


def eager_only(formula: Function) -> dict[str, Function]:
    return {"eager": functools.partial(functools.partial, formula)}
