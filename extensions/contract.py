"""What an op promises, whichever backend serves it."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kernel_loader.extensions import builtin_ops
from kernel_loader.extensions.arguments import dtype_name
from kernel_loader.extensions.call import Call

# The call's description, its positional arguments, and the options that are not at their default.
Bound = tuple[Call, tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Contract:
    """Each built-in op has one, as CONTRACT in its `contract` module."""

    op: str
    # Has the op's public signature. Raises on bad input, once for all backends.
    bind: Callable[..., Bound]
    # Other names under which an outside callable may take an option.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # What landing on the reference costs, if that deserves a warning.
    reference_cost: str | None = None
    # Serves a call on DTensors, given the kernel and the bound arguments.
    run_sharded: Callable[..., Any] | None = None

    @property
    def builtin(self) -> bool:
        return self.op in builtin_ops()

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.bind).replace(return_annotation=inspect.Signature.empty)


@functools.cache
def contract_of(op: str) -> Contract:
    if op not in builtin_ops():
        return Contract(op, _bind_anything)
    contract: Contract = importlib.import_module(f"kernel_loader.extensions.{op}.contract").CONTRACT
    return contract


def _bind_anything(*args: Any, **kwargs: Any) -> Bound:
    """An op from another package has no checks of ours: its first tensor describes the call."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    if not tensors:
        return Call("cpu", None, "none", options=tuple(kwargs)), args, kwargs
    first = tensors[0]
    backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    features = ("backward",) if backward else ()
    call = Call(first.device.type, first.device.index, dtype_name(first), features, tuple(kwargs))
    return call, args, kwargs
