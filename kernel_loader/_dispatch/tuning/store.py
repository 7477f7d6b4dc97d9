"""The tuning files: one for each combination of CPU and torch that shares the cache.

A file is ignored, with one warning, if it is damaged, of a newer format, or of another machine or
torch, or if a package that took part has changed its version. `tune` renames such a file to end in
`.old`. A file of 0.1.0 has no digests of source, so all its times hold.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.system import cpu_name, versions
from kernel_loader._dispatch.tuning.evidence import UNTUNED, Entrant, Measurement, Tuning
from kernel_loader._dispatch.tuning.source import source_digest
from kernel_loader._dispatch.warn import warn_once
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.op_builder.cache import cache_folder
from kernel_loader.op_builder.isa import chosen_isa
from kernel_loader.op_builder.spec import short_digest
from kernel_loader.op_builder.store import write_atomically

FORMAT = 1


class Stored(NamedTuple):
    path: str | None = None  # None if nothing was ever tuned
    tuning: Tuning = UNTUNED
    packages: Mapping[str, str] = {}  # the versions of those behind the timed extensions
    problem: str | None = None  # why the file is ignored
    is_own: bool = False  # it was measured on this machine


def tuning_folder() -> str:
    return os.path.join(cache_folder(), "tuning")


def machine_key() -> dict[str, str]:
    return {"cpu": cpu_name(), "isa": chosen_isa(), "torch": versions()["torch"]}


def own_path() -> str:
    return os.path.join(tuning_folder(), f"{short_digest(*machine_key().values())}.json")


def current_tuning() -> Tuning:
    """What the loader follows. Warns once of a file that it ignores."""
    stored = find()
    if stored.problem:
        fix = "run `kernel-loader tune`, or set KERNEL_LOADER_TUNING=0"
        warn_once(stored.path, f"ignoring {stored.path}: {stored.problem}; fix: {fix}")
    return stored.tuning


def find() -> Stored:
    """This machine's file. Failing that, the newest other one, which says why it does not apply."""
    first = None
    for stored in _all_files():
        if stored.is_own or stored.path == own_path():
            return stored
        first = first or stored
    return first or Stored()


def save(new: Sequence[Measurement], packages: Iterable[str]) -> None:
    """Keeps the earlier measurements of other ops, devices and dtypes."""
    path, stored, replaced = own_path(), find(), {m[:3] for m in new}
    if stored.problem and stored.path == path:  # perhaps another release's: not ours to destroy
        os.replace(path, f"{path}.{os.urandom(4).hex()}.old")
    kept = [m for m in stored.tuning.measurements if m[:3] not in replaced]
    installed = {
        name: this_machine().package_version(name) for name in (*stored.packages, *packages)
    }
    content = {
        "format": FORMAT,
        "machine": machine_key(),
        "packages": {name: version for name, version in installed.items() if version},
        "measurements": [
            m._asdict() | {"entrants": [*map(_record, m.entrants)]} for m in (*kept, *new)
        ],
    }
    write_atomically(path, json.dumps(content).encode())


def forget() -> list[str]:
    """Remove this machine's files, and return their paths."""
    paths = [s.path for s in _all_files() if s.path and (s.is_own or s.path == own_path())]
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
    return paths


def _all_files() -> Iterator[Stored]:
    """`own_path`, then the newest first. The name of a file of 0.1.0 depends on its version."""
    if stamps := _stamps():
        own, key = own_path(), tuple(machine_key().items())
        for path in sorted(stamps, key=lambda path: (path == own, stamps[path]), reverse=True):
            yield _read(path, stamps[path], key)


def _source_of(name: str) -> str | None:
    extension = REGISTRY.find(name)
    return source_digest(extension) if extension else None


def _record(entrant: Entrant) -> dict[str, Any]:
    """Times that have no digest take the present one, so that the next change outdates them."""
    return entrant._asdict() | {"source": entrant.source or _source_of(entrant.extension)}


def _stamps() -> dict[str, tuple[int, ...]]:
    stamps: dict[str, tuple[int, ...]] = {}
    with contextlib.suppress(OSError), os.scandir(tuning_folder()) as entries:
        for entry in entries:
            if entry.name.endswith(".json") and entry.is_file():
                status = entry.stat()
                stamps[entry.path] = (status.st_mtime_ns, status.st_size, status.st_ino)
    return stamps


@functools.lru_cache(maxsize=64)
def _read(path: str, stamp: tuple[int, ...], key: tuple[tuple[str, str], ...]) -> Stored:
    """`stamp` is there to make a changed file miss the cache."""
    try:
        with open(path, "rb") as file:
            content = json.load(file)
        if (found := _checked(content["format"], int)) != FORMAT:
            return Stored(path, problem=f"its format is {found}, and this release reads {FORMAT}")
        machine, packages = content["machine"], content["packages"]
        is_own = all(machine[name] == value for name, value in key)
        then = {name: machine[name] for name, _ in key} | packages
        now = {name: this_machine().package_version(name) for name in packages} | dict(key)
        for name, value in then.items():
            if now[name] not in (value, None):  # what is uninstalled no longer competes
                problem = f"it was measured with {name} {value}, not {now[name]}"
                return Stored(path, problem=problem, is_own=is_own)
        tuning = Tuning(map(_measurement, content["measurements"]), _source_of)
        return Stored(path, tuning, packages, is_own=True)
    except OSError as error:
        return Stored(path, problem=f"it cannot be read ({error.strerror})")
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        return Stored(path, problem=f"it is damaged ({type(error).__name__}: {error})")


def _measurement(record: Any) -> Measurement:
    op, device, dtype, sample = (
        _checked(record[k], str) for k in ("op", "device", "dtype", "sample")
    )
    size = _checked(record["size"], str, type(None))
    features = tuple(sorted({_checked(name, str) for name in _checked(record["features"], list)}))
    entrants = tuple(map(_entrant, record["entrants"]))
    if not entrants:
        raise ValueError(f"{sample} has no entrants")
    return Measurement(op, device, dtype, size, features, sample, entrants)


def _entrant(record: Any) -> Entrant:
    name, heavy = _checked(record["extension"], str), _checked(record["heavy"], bool)
    source = _checked(record.get("source"), str, type(None))
    if rejected := _checked(record["rejected"], str, type(None)):
        return Entrant(name, None, heavy, rejected, source)
    if not 1e-12 < (seconds := _checked(record["seconds"], float, int)) < 1e12:
        raise ValueError(f"{seconds} is not a time")
    return Entrant(name, seconds, heavy, None, source)


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"found {type(value).__name__} in place of {kinds[0].__name__}")
    return value
