"""Which extensions exist: built in, from entry points, and registered by hand."""

import functools
import importlib.metadata
import inspect
import numbers
from collections.abc import Iterable
from typing import Any

from kernel_loader.extensions import builtin_ops
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.op import Op

ENTRY_POINT_GROUP = "kernel_loader.extensions"


class Registry:
    def __init__(self) -> None:
        self._registered: dict[str, _Extension] = {}
        self._from_plugins: dict[str, _Extension] = {}
        self._plugin_ops: dict[str, Op] = {}
        self._registered_ops: dict[str, Op] = {}
        self._broken_plugins: dict[str, str] = {}
        self._entry_points: dict[str, importlib.metadata.EntryPoint] = {}  # by extension name
        self._plugins_read = False

    def register(self, given: type[_Extension] | _Extension | Op) -> None:
        self._add_any(self._registered, self._registered_ops, given)

    def outside(self) -> list[_Extension]:
        return [*self._outside().values()]

    def declarations(self) -> dict[str, Op]:
        self._read_plugins()
        return {**builtin_ops(), **self._plugin_ops, **self._registered_ops}

    def declaration(self, op: str) -> Op | None:
        return self.declarations().get(op)

    def ops(self) -> list[str]:
        self._read_plugins()
        return self._known_ops()

    def op_of(self, extension: _Extension) -> str | None:
        return extension.op or _longest_prefix(extension.name, self.ops())

    def extensions(self, op: str) -> list[_Extension]:
        outside = self._outside()
        built_in = [e for e in _built_in(op) if e.name not in outside]
        return built_in + [e for e in outside.values() if self.op_of(e) == op]

    def all_extensions(self) -> list[_Extension]:
        return [e for op in self.ops() for e in self.extensions(op)] + self.without_op()

    def without_op(self) -> list[_Extension]:
        return [e for e in self._outside().values() if self.op_of(e) is None]

    def distribution_of(self, name: str) -> str | None:
        """The installed package whose entry point brought this extension."""
        entry = self._entry_points.get(name)
        return entry.dist.name if entry and entry.dist else None

    def find(self, name: str) -> _Extension | None:
        built_in = _built_in(_longest_prefix(name, builtin_ops()) or "")
        return self._outside().get(name) or next((e for e in built_in if e.name == name), None)

    def broken_plugins(self) -> dict[str, str]:
        """The error of each entry point that could not be loaded, by its name."""
        self._read_plugins()
        return dict(self._broken_plugins)

    def _outside(self) -> dict[str, _Extension]:
        self._read_plugins()
        return {
            name: extension
            for name, extension in (self._from_plugins | self._registered).items()
            if not self._is_superseded(extension)
        }

    def _is_superseded(self, extension: _Extension) -> bool:
        """Declaring an op again drops the backends that only its earlier declaration listed."""
        listing = extension._declaration
        if listing is None or type(extension) not in listing._extensions:
            return False
        return self._registered_ops.get(listing.name, listing) is not listing

    def _known_ops(self) -> list[str]:
        outside = (self._from_plugins | self._registered).values()
        return sorted({*builtin_ops(), *(extension.op for extension in outside if extension.op)})

    def _add_any(self, table: dict[str, _Extension], ops: dict[str, Op], given: Any) -> list[str]:
        """The names of the extensions that it brings. If it raises, nothing has changed."""
        if isinstance(given, Op) and given.name in builtin_ops():
            raise ValueError(f"op {given.name!r} is built in; register only a backend of it")
        listed = given._extensions if isinstance(given, Op) else [given]
        extensions = [self._checked(extension) for extension in listed]
        table.update({extension.name: extension for extension in extensions})
        if isinstance(given, Op):
            ops[given.name] = given
        return [extension.name for extension in extensions]

    def _checked(self, given: Any) -> _Extension:
        extension = instantiate(given)
        if extension.name in self._known_ops() or extension.name == extension.op:
            raise ValueError(f"name {extension.name!r} is an op's name; use '<op>_<backend>'")
        if extension.op and extension.op not in self._known_ops():
            built_in = _built_in(_longest_prefix(extension.op, builtin_ops()) or "")
            if extension.op in (
                *self._registered,
                *self._from_plugins,
                *(e.name for e in built_in),
            ):
                raise ValueError(f"op {extension.op!r} is already an extension's name")
        return extension

    def _read_plugins(self) -> None:
        """Takes no lock, so that neither a fork nor a plugin's own import can deadlock on one.

        Racing threads each read every entry point, and reach the same result.
        """
        if self._plugins_read:
            return
        for entry in _plugin_entry_points():
            try:
                loaded = entry.load()
                if inspect.ismodule(loaded):  # it may also register its classes itself
                    loaded = getattr(loaded, "EXTENSIONS", ())
                for given in loaded if isinstance(loaded, (list, tuple)) else [loaded]:
                    for name in self._add_any(self._from_plugins, self._plugin_ops, given):
                        self._entry_points[name] = entry
                self._broken_plugins.pop(entry.name, None)
            except (Exception, SystemExit) as error:
                self._broken_plugins[entry.name] = f"{type(error).__name__}: {error}"
        self._plugins_read = True


def instantiate(given: Any) -> _Extension:
    extension = given() if isinstance(given, type) and issubclass(given, _Extension) else given
    if not isinstance(extension, _Extension):
        raise TypeError(f"extension must be a subclass of _Extension, not {given!r}")
    kind = type(extension).__name__
    if not isinstance(extension.name, str) or not extension.name:
        raise ValueError(f"{kind} has no name; pass name= to _Extension.__init__")
    if not isinstance(extension.priority, numbers.Real):
        raise TypeError(f"priority of {kind} must be a number, not {extension.priority!r}")
    for limit in ("devices", "dtypes", "features"):
        value = getattr(extension, limit)
        if isinstance(value, str) or not all(isinstance(item, str) for item in value or ()):
            raise TypeError(f"{limit} of {kind} must be a tuple of strings, not {value!r}")
    return extension


def _plugin_entry_points() -> Iterable[importlib.metadata.EntryPoint]:
    """Parsing every package's entry points would slow each first load, and few have a plugin."""
    texts = (found.read_text("entry_points.txt") for found in importlib.metadata.distributions())
    if any(text and ENTRY_POINT_GROUP in text for text in texts):
        return importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return ()


@functools.cache
def _built_in(op: str) -> tuple[_Extension, ...]:
    return tuple(kind() for kind in builtin_ops()[op]._extensions) if op in builtin_ops() else ()


def _longest_prefix(name: str, ops: Iterable[str]) -> str | None:
    return max((op for op in ops if name.startswith(f"{op}_")), key=len, default=None)


REGISTRY = Registry()
