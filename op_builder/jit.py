"""Getting a library at run time: prebuilt, else cached, else compiled now.

The warm path writes nothing, takes no file lock and starts no process.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kernel_loader.op_builder import cache
from kernel_loader.op_builder.environment import read_switch
from kernel_loader.op_builder.errors import (
    BuildError,
    CannotCompileError,
    IsaRefusedError,
    announce,
)
from kernel_loader.op_builder.spec import BuildSpec, identifier
from kernel_loader.op_builder.store import Entry, Headers, unchanged
from kernel_loader.op_builder.toolchain import Toolchain, environment_flags, toolchain_for

Opener = Callable[[str], Any]


class Opened(NamedTuple):
    library: Any
    headers: Headers  # to check again on each load; empty where a stored record has them


_outcomes: dict[tuple[object, ...], Opened | BuildError] = {}
_locks: dict[str, threading.Lock] = {}
_announced: set[str] = set()

if hasattr(os, "register_at_fork"):  # the thread that holds a lock does not exist in the child
    os.register_at_fork(after_in_child=_locks.clear)


class Request:
    """One description, as the sources and the environment stand now."""

    def __init__(self, spec: BuildSpec) -> None:
        self.spec, self.sources = spec, spec.scan()
        self.name = spec.entry_name(self.sources, environment_flags(spec))
        self.entry = Entry(os.path.join(cache.builds_folder(), self.name))
        self.cache = cache.cache_state(self.name)
        self.toolchain = usable_toolchain(spec.uses_cuda, bool(spec.abi))
        self.compiler = self.toolchain.identity() if isinstance(self.toolchain, Toolchain) else None

    def stored(self) -> Iterator[tuple[str, str]]:
        """Each intact library that fits, as ("aot" or "cached", its path)."""
        if self.spec.prebuilt_dir:
            folder = os.path.join(self.spec.prebuilt_dir, self.spec.prebuilt_name(self.sources))
            if path := Entry(folder).find(self.spec, None):
                yield "aot", path
        if self.cache.readable and (path := self.entry.find(self.spec, self.compiler)):
            yield "cached", path

    def isa_refusal(self) -> str | None:
        return self.entry.refusal(self.compiler) if self.compiler and self.cache.readable else None


def usable_toolchain(needs_nvcc: bool, is_linked: bool = False) -> Toolchain | CannotCompileError:
    """The compilers to use at run time, or why there are none."""
    if not read_switch("KERNEL_LOADER_JIT", True):
        return CannotCompileError(
            "not built, and KERNEL_LOADER_JIT=0 forbids compiling",
            "run `kernel-loader build`, or install with BUILD_EXT=1",
            broken=False,
        )
    try:
        return toolchain_for(needs_nvcc, is_linked)
    except CannotCompileError as error:
        return error


def build_state(specs: Sequence[BuildSpec]) -> str:
    """Where `load` would get the library: "aot", "cached", or "jit" if nothing is stored."""
    return forecast(specs)[0]


def forecast(specs: Sequence[BuildSpec]) -> tuple[str, str | None]:
    """The `build_state`, and the instruction set of that library if there can be one."""
    for request in map(Request, specs):
        for state, _ in request.stored():
            return state, request.spec.isa
        if request.compiler and not request.isa_refusal():
            return "jit", request.spec.isa
    return "jit", None


def load(specs: Sequence[BuildSpec], opener: Opener = ctypes.CDLL) -> Any:
    """Open the first of `specs`, or a later one where the compiler cannot give an earlier."""
    passed: list[BuildError] = []
    for spec in specs:
        try:
            library = _load_one(spec, opener)
        except (CannotCompileError, IsaRefusedError) as error:
            passed.append(error)
            continue
        if passed:
            _announce_once(f"using {spec.title}, not the faster {specs[0].isa}: {passed[0]}")
        return library
    raise passed[0]


def fill_cache(spec: BuildSpec) -> None:
    """Build without opening, which suits code that this CPU cannot run."""
    request = Request(spec)
    _obtain(request, opener=str)
    if not any(request.stored()):
        raise BuildError(f"{spec.title} could not be stored in {request.cache.folder}")


def why_unbuilt(spec: BuildSpec, error: BuildError) -> BuildError:
    """`error`, which says why nothing can be compiled, with a word on any prebuilt library."""
    folder = spec.prebuilt_dir
    shipped = os.listdir(folder) if folder and os.access(folder, os.R_OK | os.X_OK) else []
    if not any(name.startswith(f"{identifier(spec.name)}-") for name in shipped):
        return error
    unfit = "the prebuilt library is damaged, or was made for other sources or another system"
    return CannotCompileError(f"{error.reason} ({unfit})", error.fix, error.broken)


def open_stored(request: Request, opener: Opener) -> tuple[Opened | None, BuildError | None]:
    """The first stored library that opens; else None, with the error of one that did not."""
    failure = None
    for _, path in request.stored():
        try:
            return Opened(open_library(path, opener), {}), None
        except BuildError as error:
            failure = error
    return None, failure


def open_library(path: str, opener: Opener) -> Any:
    try:
        return opener(path)
    except (OSError, ImportError) as error:
        problem = str(error)
    if "failed to map segment" in problem or "not permitted" in problem:  # mounted noexec
        from kernel_loader.op_builder.build import open_copy

        if (library := open_copy(path, opener)) is not None:
            return library
    fix = None
    if "GLIBCXX_" in problem or "CXXABI_" in problem:
        fix = (
            "this process has an older libstdc++ than the compiler; update it (conda install "
            "libstdcxx-ng), or set CXXFLAGS=-static-libstdc++"
        )
    raise BuildError(f"the library was built but does not load: {problem}", fix)


def _load_one(spec: BuildSpec, opener: Opener) -> Any:
    with _locks.setdefault(f"{spec.name} {spec.isa}", threading.Lock()):
        request = Request(spec)
        key = (request.entry, request.compiler, request.cache, spec.cuda, *request.stored())
        known = _outcomes.get(key)
        if known is None or (isinstance(known, Opened) and not unchanged(spec, known.headers)):
            try:
                _outcomes[key] = _obtain(request, opener)
            except CannotCompileError:
                raise
            except BuildError as error:
                _outcomes[key] = error
        outcome = _outcomes[key]
    if isinstance(outcome, BuildError):
        raise outcome.with_traceback(None)
    return outcome.library


def _obtain(request: Request, opener: Opener) -> Opened:
    opened, failure = open_stored(request, opener)
    if opened:
        return opened
    if not isinstance(request.toolchain, Toolchain):
        raise failure or why_unbuilt(request.spec, request.toolchain)
    if refusal := request.isa_refusal():
        raise IsaRefusedError(refusal, "upgrade it")
    from kernel_loader.op_builder.build import build_and_open

    return build_and_open(request, request.toolchain, opener)


def _announce_once(message: str) -> None:
    if message not in _announced:
        _announced.add(message)
        announce(message)
