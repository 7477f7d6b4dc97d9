"""What can run: shared machinery, and one folder for each family of ops.

Internal. Listing ops and extensions needs the standard library alone, because setup.py does it.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernel_loader.extensions.core.bases.extension import _Extension
    from kernel_loader.extensions.core.op import Op

_FAMILIES = (
    "attention",
    "experts",
    "fused",
    "gated",
    "linear",
    "losses",
    "norms",
    "optimizers",
    "quantized",
    "recurrent",
    "rotary",
    "sampling",
    "softmax",
)


@functools.cache
def builtin_ops() -> Mapping[str, Op]:
    families = (importlib.import_module(f"{__name__}.ops.{name}") for name in _FAMILIES)
    ops = (op for family in families for op in family.OPS)
    return {op.name: op for op in sorted(ops, key=lambda op: op.name)}


def all_extensions() -> tuple[type[_Extension], ...]:
    return tuple(extension for op in builtin_ops().values() for extension in op._extensions)
