"""Where the build cache is, whether it may be used, and where to work when it may not."""

import os
import stat
import sys
from typing import NamedTuple

from kernel_loader.op_builder.errors import BuildError
from kernel_loader.op_builder.spec import FORMAT

WORK_PREFIX = "kernel-loader-build-"


class CacheState(NamedTuple):
    folder: str
    readable: bool  # libraries may be loaded from it
    writable: bool
    problem: str | None  # such as "is read-only"


def cache_folder() -> str:
    if given := os.environ.get("KERNEL_LOADER_CACHE", "").strip():
        return os.path.abspath(os.path.expanduser(given))
    variable, default = {
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    base = os.environ.get(variable, "")
    if not os.path.isabs(base):
        base = os.path.expanduser(default)
    # A user with no home keeps the "~", which must not become a folder in the working directory.
    return os.path.join(base if os.path.isabs(base) else os.devnull, "kernel-loader")


def builds_folder() -> str:
    return os.path.join(cache_folder(), f"builds-v{FORMAT}")


def zig_folder() -> str:
    return os.path.join(cache_folder(), "zig-libraries")


def folder_for_torch_builds() -> str:
    """One for each Python and torch, since torch's builder does not tell them apart."""
    import torch

    state = cache_state()
    if not state.readable:
        raise BuildError(f"the cache {state.folder} {state.problem}", "set KERNEL_LOADER_CACHE")
    versions = f"{sys.implementation.cache_tag}-torch{torch.__version__}"
    return os.path.join(state.folder, "torch-builds", versions)


def cache_state(entry_name: str = "") -> CacheState:
    """Of the whole cache, or of the way to one entry. Writes nothing."""
    folder, builds = cache_folder(), builds_folder()
    nearest = os.path.join(builds, entry_name)
    if any(map(_open_to_all, (folder, builds, nearest))):
        return CacheState(folder, False, False, "is world-writable, so anyone could plant code")
    while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
        nearest = os.path.dirname(nearest)
    if not os.path.isdir(nearest):
        return CacheState(folder, False, False, f"cannot be made: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        return CacheState(folder, True, False, "is read-only")
    return CacheState(folder, True, True, None)


def temp_folders() -> list[str]:
    """Where a private folder may be made, best first."""
    usual = [*map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp", "/var/tmp", "/dev/shm", "."]
    folders = (os.path.abspath(path) for path in usual if path and os.access(path, os.W_OK))
    return list(dict.fromkeys(folders))


def _open_to_all(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return os.name == "posix" and stat.S_ISDIR(mode) and bool(mode & stat.S_IWOTH)
