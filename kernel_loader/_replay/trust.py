"""Whose code a pass runs. No guard sees a global, a clock or a `print`, so that matters."""

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch.nn import Module

from kernel_loader._replay.snapshot import Snapshot
from kernel_loader._replay.tape import NotReplayableError

# Integrations add their library to the first if its release is tested, and to the second the
# qualified names of hooks that do nothing in a call that they let through.
TESTED_PACKAGES = {"torch", "kernel_loader", "typing_extensions", *sys.stdlib_module_names}
IDLE_HOOKS: set[str] = set()
_COMPILED = "__compiled_fn"  # torch.compile leaves its graphs among a file's globals


def require_no_hooks(model: Module) -> None:
    """Those of the model itself run outside its pass."""
    for name, layer in model.named_modules():
        hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
        if name and any(_name_of(hook) not in IDLE_HOOKS for hook in hooks):
            raise NotReplayableError(f"{name} has a hook")
        if name and (layer._compiled_call_impl or hasattr(layer, "_torchdynamo_orig_callable")):
            raise NotReplayableError(f"{name} is compiled")


def require_tested_code(snapshot: Snapshot) -> None:
    layers = [kind for kind in snapshot.classes if issubclass(kind, Module)]
    tables = [*snapshot.scopes, *map(vars, layers)]
    members = (v for table in tables for name, v in table.items() if _COMPILED not in str(name))
    functions = (each for each in members if type(each) is FunctionType)
    for code in (*layers, *snapshot.callables, *functions):
        if not TESTED_PACKAGES.issuperset(_packages_of(code)):
            raise NotReplayableError(f"{_name_of(code)} is not code that we know; see replay=True")


def _packages_of(code: Any) -> Iterator[str]:
    """A wrapper may bear the name of what it wraps, but its globals are its own."""
    if isinstance(code, FunctionType):
        yield code.__globals__.get("__name__", "").partition(".")[0]
    else:
        yield str((code if isinstance(code, type) else type(code)).__module__).partition(".")[0]
    for name in () if isinstance(code, type) else ("__wrapped__", "__func__", "func"):
        if (inner := getattr(code, name, None)) is not None:
            yield from _packages_of(inner)


def _name_of(code: Any) -> str:
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}.{named.__qualname__}"
