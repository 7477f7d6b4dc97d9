"""The system that a library is built for: this one, or the one that BUILD_FOR names."""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from kernel_loader.op_builder import isa
from kernel_loader.op_builder.environment import SettingError


class Target(NamedTuple):
    platform: str  # as in sys.platform
    architecture: str


# By the tag of their wheels. zig.py names the same oldest versions.
WHEEL_TARGETS = {
    "manylinux_2_28_x86_64": Target("linux", "x86_64"),
    "manylinux_2_28_aarch64": Target("linux", "aarch64"),
    "win_amd64": Target("win32", "x86_64"),
    "macosx_11_0_arm64": Target("darwin", "aarch64"),
}

WHEEL_TARGET: ContextVar[Target | None] = ContextVar("WHEEL_TARGET", default=None)


@contextlib.contextmanager
def describing_for(target: Target | None) -> Iterator[None]:
    """Inside, extensions describe their builds for a wheel of that system."""
    token = WHEEL_TARGET.set(target)
    try:
        yield
    finally:
        WHEEL_TARGET.reset(token)


def host() -> Target:
    return Target(sys.platform, isa.architecture())


def requested_tag() -> str | None:
    tag = os.environ.get("BUILD_FOR", "").strip()
    if tag and tag not in WHEEL_TARGETS:
        raise SettingError(f"BUILD_FOR is {tag!r}; use {' or '.join(WHEEL_TARGETS)}")
    return tag or None
