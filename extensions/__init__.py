"""What can run. Each subpackage is an op, and its `backends` module lists its EXTENSIONS.

Internal. Listing extensions needs the standard library alone, because setup.py does it.
"""

from __future__ import annotations

import functools
import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernel_loader.extensions.base_extension import _Extension


@functools.cache
def builtin_ops() -> tuple[str, ...]:
    here = os.path.dirname(__file__)
    names = sorted(os.listdir(here))
    return tuple(name for name in names if os.path.isfile(os.path.join(here, name, "backends.py")))


def extensions_of(op: str) -> tuple[type[_Extension], ...]:
    return tuple(importlib.import_module(f"{__name__}.{op}.backends").EXTENSIONS)


def all_extensions() -> tuple[type[_Extension], ...]:
    return tuple(extension for op in builtin_ops() for extension in extensions_of(op))
