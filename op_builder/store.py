"""One stored build: a folder with libraries, and a record for each compiler that made one.

A file appears only by an atomic rename and is never rewritten, so readers need no lock.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernel_loader.op_builder.sources import file_digest
from kernel_loader.op_builder.spec import FORMAT, BuildSpec


class Binary(NamedTuple):
    path: str
    digest: str
    headers: dict[str, str | None]  # read by the compiler but absent from the key, with digests


class Entry(NamedTuple):
    folder: str

    def find(self, spec: BuildSpec, compiler: str | None, shipped: bool = False) -> str | None:
        """An intact, current library made by this compiler, or by any for None."""
        home = os.path.dirname(spec.sources[0])
        for record in self._records(compiler):
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                path = self._library(record["digest"])
                current = all(
                    # A wheel does not bring the headers of the machine that built it.
                    (shipped and os.path.isabs(header))
                    or file_digest(os.path.join(home, header)) == digest
                    for header, digest in record["headers"].items()
                )
                if current and file_digest(path) == record["digest"]:
                    return path
        return None

    def refusal(self, compiler: str) -> str | None:
        """Why this compiler could not build for the instruction set, if it has tried."""
        return next((record.get("refusal") for record in self._records(compiler)), None)

    def publish(self, binary: Binary, compiler: str) -> str:
        path = self._library(binary.digest)
        with open(binary.path, "rb") as file:
            write_atomically(path, file.read(), 0o775)
        self.record(compiler, digest=binary.digest, headers=binary.headers)
        return path

    def record(self, compiler: str, **facts: object) -> None:
        text = json.dumps({"format": FORMAT, **facts})
        write_atomically(os.path.join(self.folder, f"{compiler}.json"), text.encode())

    def _library(self, digest: str) -> str:
        # dlopen answers a path that it has seen from memory, so new contents need a new path.
        name = os.path.basename(self.folder).partition("-")[0]
        return os.path.join(self.folder, f"{name}-{digest[:20]}.so")

    def _records(self, compiler: str | None) -> Iterator[dict[str, Any]]:
        try:
            names = [f"{compiler}.json"] if compiler else sorted(os.listdir(self.folder))
        except OSError:
            return
        for path in (os.path.join(self.folder, name) for name in names):
            if path.endswith(".json") and os.path.isfile(path):
                try:
                    with open(path, "rb") as file:
                        record = json.load(file)
                except (OSError, ValueError):
                    continue
                if isinstance(record, dict) and record.get("format") == FORMAT:
                    yield record


def make_folder(path: str) -> None:
    """Like `os.makedirs`, but never open to all users, whatever the umask."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, 0o775, exist_ok=True)


def write_atomically(path: str, content: bytes, mode: int = 0o664) -> None:
    make_folder(os.path.dirname(path))
    partial = os.path.join(os.path.dirname(path), f"{os.urandom(10).hex()}.part")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
