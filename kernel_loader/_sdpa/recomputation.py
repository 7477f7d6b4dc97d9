"""Carrying a thread's setting from a checkpoint's forward pass into its recomputation.

A recomputation runs in the backward pass, when the block that made the setting is long over. Yet it
must run the same kernels, or it would save other tensors and drop other weights.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch.autograd.function import BackwardCFunction

from kernel_loader.extensions.core.torch_private import (
    constant_result,
    is_in_autograd_function,
    is_torchs_checkpoint,
    wrap_recomputations,
)

Function = Callable[..., Any]
Setting = Callable[[], contextlib.AbstractContextManager[Any]]  # each call enters it anew

_finders: list[Callable[[], Setting | None]] = []


@constant_result
def repeat_in_checkpoints(current_setting: Callable[[], Setting | None]) -> None:
    """From now on, each of torch's checkpoints recomputes under what this gave at its start."""
    if not _finders:
        wrap_recomputations(_under_current_settings)
    if current_setting not in _finders:
        _finders.append(current_setting)


def enclosing_functions() -> list[Any]:
    """The contexts of the autograd functions whose `forward` is running."""
    found, frame = [], sys._getframe(1) if is_in_autograd_function() else None
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            found += [first] * isinstance(first, BackwardCFunction)
        frame = frame.f_back
    return found


def repeat_in_functions(kind: Hashable, setting: Setting, outside: list[Any]) -> bool:
    """For other libraries' checkpoints, which are autograd functions. False if one is not found.

    Those `outside` began before the setting, so their recomputation makes it again by itself.
    """
    functions = enclosing_functions()
    for context in functions:
        repeated = vars(context).setdefault("_kernel_loader_repeats", set())
        if kind not in repeated and context not in outside and not is_torchs_checkpoint(context):
            repeated.add(kind)
            backward = vars(context).get("apply")  # which the engine calls
            backward = backward or functools.partial(_backward, weakref.ref(context))
            context.apply = _under(setting, backward)
    return bool(functions)


def _backward(reference: weakref.ref[Any], *gradients: Any) -> Any:
    context: Any = reference()
    return type(context).apply(context, *gradients)


def _under_current_settings(function: Function) -> Function:
    for find in _finders:
        if setting := find():
            function = _under(setting, function)
    return function


def _under(setting: Setting, function: Function) -> Function:
    def run(*args: Any, **keywords: Any) -> Any:
        with setting():
            return function(*args, **keywords)

    return run
