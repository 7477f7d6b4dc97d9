"""Finding the files that a build reads, without running a compiler."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernel_loader.op_builder.errors import BuildError

_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(["<])([^">\n]+)[">]')


class Sources(NamedTuple):
    files: dict[str, bytes]  # by real path: the sources, then each header that they reach
    includes: frozenset[str]  # as spelled, whether or not one of the folders holds them
    digest: str  # of the contents and of who includes whom, but not of where they lie


class Interface(NamedTuple):
    """Headers whose contents may change while a binary that was built on them still serves."""

    folder: str  # a real path
    version: int  # rises when it no longer does


def scan(
    sources: Sequence[str], include_dirs: Sequence[str], interface: Interface | None = None
) -> Sources:
    """Follow every include, whatever `#if` surrounds it, but none into the interface."""
    paths = [os.path.realpath(source) for source in sources]
    numbers = {path: number for number, path in enumerate(paths)}
    files, includes, digest = {}, set(), hashlib.sha256()
    found: dict[str, str | None] = {}
    for path in paths:  # grows as headers are found
        files[path] = text = _read(path)
        digest.update(hashlib.sha256(text).digest())
        for bracket, spelled in _INCLUDE.findall(text):
            name = os.fsdecode(spelled)
            folders = [os.path.dirname(path), *include_dirs] if bracket == b'"' else include_dirs
            header = next(_matches(name, folders, found), None)
            includes.add(name)
            if header and interface and header.startswith(interface.folder + os.sep):
                digest.update(b"interface %d," % interface.version)
                continue
            if header and header not in numbers:
                numbers[header] = len(paths)
                paths.append(header)
            digest.update(b"%d," % (numbers[header] if header else -1))
    return Sources(files, frozenset(includes), digest.hexdigest())


def file_digest(path: str) -> str | None:
    """None for anything but a readable regular file."""
    try:
        if os.path.isfile(path):  # opening a pipe would block
            with open(path, "rb") as file:
                return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        pass
    return None


def _matches(name: str, folders: Sequence[str], found: dict[str, str | None]) -> Iterator[str]:
    for folder in folders:
        path = os.path.join(folder, name)
        if path not in found:
            found[path] = os.path.realpath(path) if os.path.isfile(path) else None
        if match := found[path]:
            yield match


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise BuildError(
            f"cannot read the source file {path}: {error.strerror}",
            "check sources_files(), and that the package installs its sources",
        ) from None
