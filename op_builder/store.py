"""One stored build: a folder with libraries, and a record for each compiler that made one.

A file appears only by an atomic rename and is never rewritten, so readers need no lock.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernel_loader.op_builder.cuda import covers
from kernel_loader.op_builder.sources import file_digest
from kernel_loader.op_builder.spec import FORMAT, BuildSpec, short_digest

PULSE = "pulse"  # rewritten every second while a build runs

Headers = dict[str, str | None]  # digests of what the compiler read but the key leaves out


class Binary(NamedTuple):
    spec: BuildSpec
    path: str
    digest: str
    sources_digest: str
    headers: Headers


class Entry(NamedTuple):
    folder: str

    def find(self, spec: BuildSpec, compiler: str | None) -> str | None:
        """An intact, current library made by this compiler, or by any for None."""
        prefix = compiler or ""
        if compiler and spec.cuda and spec.cuda.pinned:
            prefix = _record_name(spec, compiler)
        gpus = spec.cuda.gpus if spec.cuda else ()
        for record in self.records(prefix):
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                if (
                    unchanged(spec, record["headers"], may_be_absent=compiler is None)
                    and all(covers(record["architectures"], gpu) for gpu in gpus)
                    and (path := self.intact_library(record))
                ):
                    return path
        return None

    def intact_library(self, record: dict[str, Any]) -> str | None:
        path = self._library(digest := str(record.get("digest")))
        return path if file_digest(path) == digest else None

    def refusal(self, compiler: str) -> str | None:
        """Why this compiler could not build for the instruction set, if it has tried."""
        return next((record.get("refusal") for record in self.records(compiler)), None)

    def publish(self, binary: Binary, compiler: str) -> str:
        spec, path = binary.spec, self._library(binary.digest)
        if os.name != "nt" or file_digest(path) != binary.digest:  # it cannot replace one in use
            with open(binary.path, "rb") as file:
                write_atomically(path, file.read(), 0o775)
        self.record(
            _record_name(spec, compiler),
            digest=binary.digest,
            sources=binary.sources_digest,
            headers=binary.headers,
            architectures=spec.cuda.architectures if spec.cuda else (),
        )
        return path

    def record(self, name: str, **facts: object) -> None:
        text = json.dumps({"format": FORMAT, **facts})
        write_atomically(os.path.join(self.folder, f"{name}.json"), text.encode())

    def _library(self, digest: str) -> str:
        # dlopen answers a path that it has seen from memory, so new contents need a new path.
        # Windows and macOS open a library of any suffix.
        name = os.path.basename(self.folder).partition("-")[0]
        return os.path.join(self.folder, f"{name}-{digest[:20]}.so")

    def records(self, prefix: str = "") -> Iterator[dict[str, Any]]:
        try:
            names = sorted(name for name in os.listdir(self.folder) if name.startswith(prefix))
        except OSError:
            return
        for path in (os.path.join(self.folder, name) for name in names):
            if path.endswith(".json") and os.path.isfile(path):
                try:
                    with open(path, "rb") as file:
                        record = json.load(file)
                except (OSError, ValueError, RecursionError):
                    continue
                if isinstance(record, dict) and record.get("format") == FORMAT:
                    yield record


def unchanged(spec: BuildSpec, headers: Headers, may_be_absent: bool = False) -> bool:
    """A wheel or an image need not bring the headers of the machine that built it."""
    home = os.path.realpath(os.path.dirname(spec.sources[0])) if headers else ""
    for header, recorded in headers.items():
        digest = file_digest(os.path.join(home, header))
        if digest != recorded and not (may_be_absent and digest is None):
            return False
    return True


def _record_name(spec: BuildSpec, compiler: str) -> str:
    return f"{compiler}-{short_digest(spec.cuda.architectures)}" if spec.cuda else compiler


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
