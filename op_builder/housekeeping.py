"""Listing and removing what the builder wrote. Files of any other name are never touched."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from typing import NamedTuple

from kernel_loader.op_builder import cache
from kernel_loader.op_builder.store import PULSE, Entry

DAY = 24 * 3600.0

_BUILDS = re.compile(r"builds-v\d+")
_ENTRY = re.compile(r"(\w+)-(\w+)-[0-9a-f]{20}")
_FILE = re.compile(rf"(\w+-)?[0-9a-f]{{20}}\.(so|json|part)|lock|{PULSE}|build\.log")
_WORK = re.compile(rf"{cache.WORK_PREFIX}\w{{8}}")


class Stored(NamedTuple):
    folder: str
    name: str
    isa: str
    size: int
    modified: float

    def records(self) -> list[dict[str, object]]:
        """Those that still have an intact library."""
        entry = Entry(self.folder)
        return [record for record in entry.records() if entry.intact_library(record)]

    def is_building(self, within: float) -> bool:
        with contextlib.suppress(OSError):
            return time.time() - os.path.getmtime(os.path.join(self.folder, PULSE)) < within
        return False

    def remove(self) -> None:
        for file in _children(self.folder, _FILE, folders=False):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file.path)
        _remove_if_empty(self.folder)


def stored_builds() -> list[Stored]:
    found = []
    for builds in _builds_folders():
        for entry in _children(builds, _ENTRY):
            with contextlib.suppress(FileNotFoundError):  # another process is removing it
                size = sum(file.stat().st_size for file in _children(entry.path, _FILE, False))
                name, isa, _ = entry.name.split("-")
                found.append(Stored(entry.path, name, isa, size, entry.stat().st_mtime))
    return found


def sweep(parent: str, idle_for: float = DAY) -> int:
    """Remove the folders that killed builds left in `parent`, and count them."""
    count = 0
    for work in _children(parent, _WORK):
        with contextlib.suppress(OSError):
            status = work.stat()
            is_ours = not hasattr(os, "geteuid") or status.st_uid == os.geteuid()
            if is_ours and time.time() - status.st_mtime >= idle_for:
                shutil.rmtree(work.path)
                count += 1
    return count


def sweep_cache(idle_for: float) -> int:
    count = 0
    for builds in _builds_folders():
        count += sweep(builds, idle_for)
        _remove_if_empty(builds)
    return count


def _builds_folders() -> list[str]:
    return [builds.path for builds in _children(cache.cache_folder(), _BUILDS)]


def _children(
    parent: str, pattern: re.Pattern[str], folders: bool = True
) -> Iterator[os.DirEntry[str]]:
    try:
        children = sorted(os.scandir(parent), key=lambda child: child.name)
    except OSError:
        return
    for child in children:
        if pattern.fullmatch(child.name) and child.is_dir(follow_symlinks=False) == folders:
            yield child


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
