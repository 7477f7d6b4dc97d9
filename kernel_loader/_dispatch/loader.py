"""KernelLoader: from a name to a kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar, overload

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.misspelling import misspelt_names
from kernel_loader._dispatch.registry import REGISTRY, instantiate
from kernel_loader._dispatch.settings import (
    Patterns,
    Settings,
    read_settings,
    suggestion,
    unmatched_patterns,
)
from kernel_loader._dispatch.tuning.evidence import UNTUNED
from kernel_loader._dispatch.tuning.store import current_tuning
from kernel_loader._dispatch.warn import warn_once
from kernel_loader._stored import stored
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.op import Op
from kernel_loader.extensions.core.undeclared import Undeclared

Registered = TypeVar("Registered", bound=type[_Extension] | _Extension | Op)


class KernelLoader:
    """Loads the fastest correct kernel for this machine.

    `prefer` and `disable` take extension names or globs. With `strict`, a broken extension raises
    instead of warning. Each replaces its `KERNEL_LOADER_*` environment variable.
    """

    # A subclass may list its own extensions here, as in ColossalAI.
    REGISTRY: ClassVar[list[type[_Extension]]] = []
    _given: tuple[Patterns, Patterns, bool | None] = (None, None, None)

    def __init__(
        self, prefer: Patterns = None, disable: Patterns = None, strict: bool | None = None
    ) -> None:
        settings = read_settings(prefer, disable, strict)
        self._given = (
            None if prefer is None else settings.prefer,
            None if disable is None else settings.disable,
            strict,
        )

    @classmethod
    def register_extension(cls, extension: Registered) -> Registered:
        """Add an extension class or instance, or an `Op` with its backends. Also a decorator.

        It replaces any of the same name.
        """
        if cls.REGISTRY is KernelLoader.REGISTRY:
            REGISTRY.register(extension)
        else:
            instantiate(extension)
            cls.REGISTRY.append(extension)  # type: ignore[arg-type]
        return extension

    def load(self, ext_name: str | None = None) -> Any:
        """Load an op, with fallbacks, or one extension by its name."""
        if ext_name is not None and not isinstance(ext_name, str):
            raise TypeError(f"ext_name must be a string, not {type(ext_name).__name__}")
        settings = read_settings(*self._given)
        by_name = replace(settings, prefer=(), disable=())
        listed = {extension.name: extension for extension in map(instantiate, self.REGISTRY)}
        if ext_name in listed:
            return self._kernel(ext_name, ext_name, [listed[ext_name]], by_name).load_best()
        if ext_name is None and self.REGISTRY is not KernelLoader.REGISTRY:
            _warn_of_unmatched(settings, list(listed))
            name = type(self).__name__
            return self._kernel(name, name, list(listed.values()), settings).load_best()
        if ext_name is None:
            raise TypeError(f"load() needs ext_name: one of {', '.join(REGISTRY.ops())}")

        for message in misspelt_names():
            warn_once(message, message)
        op, extensions = resolve(ext_name, list(listed))
        if whole_op := ext_name in REGISTRY.ops():
            _warn_of_unmatched(settings, [])
        kernel = self._kernel(ext_name, op, extensions, settings if whole_op else by_name)
        kernel.load_best()
        return kernel

    @overload
    def report(self, *, as_dict: Literal[False] = False) -> str: ...
    @overload
    def report(self, *, as_dict: Literal[True]) -> dict[str, Any]: ...
    def report(self, *, as_dict: bool = False) -> str | dict[str, Any]:
        """What `kernel-loader report` prints, or with `as_dict` what `--json` does.

        It follows this loader's `prefer` and `disable`, and builds nothing.
        """
        from kernel_loader._dispatch.report import facts, text

        listed = {type(self).__name__: self.REGISTRY} if self.REGISTRY else {}
        found = facts.gather(*self._given[:2], listed)
        return found if as_dict else text.render(found)

    def _kernel(
        self, name: str, op: str, extensions: list[_Extension], settings: Settings
    ) -> Kernel:
        for extension in extensions:
            is_named = extension.name == name or extension.name.lower() in settings.prefer
            if is_named and not settings.disables(extension.name):
                extension._fetch(this_machine())
        declared, recipe = REGISTRY.declaration(op), (_restore, (name, *self._given))
        contract = declared._contract() if declared else Undeclared(op)
        tuned = settings.tuning and declared and len(extensions) > 1
        return Kernel(
            contract, extensions, settings, recipe, current_tuning() if tuned else UNTUNED
        )


def resolve(name: str, listed: Sequence[str] = ()) -> tuple[str, list[_Extension]]:
    """The op and the extensions that the name of an op, or of one extension, stands for."""
    if name in REGISTRY.ops():
        return name, REGISTRY.extensions(name)
    if extension := REGISTRY.find(name):
        return REGISTRY.op_of(extension) or name, [extension]
    raise _unknown_name(name, listed)


@stored
def _restore(name: str, prefer: Patterns, disable: Patterns, strict: bool | None) -> Any:
    """Saved models name this function: its module, name and parameters must never change."""
    return KernelLoader(prefer, disable, strict).load(name)


def _warn_of_unmatched(settings: Settings, listed: list[str]) -> None:
    if settings.prefer or settings.disable:
        names = [extension.name for extension in REGISTRY.all_extensions()] + listed
        for message in unmatched_patterns(settings, names):
            warn_once(message.partition(";")[0], message)


def _unknown_name(name: str, listed: Sequence[str]) -> ValueError:
    names = [*REGISTRY.ops(), *(extension.name for extension in REGISTRY.all_extensions()), *listed]
    hint = suggestion(name, names) or f"; the ops are {', '.join(REGISTRY.ops())}"
    plugins = REGISTRY.broken_plugins().items()
    broken = "".join(f"\nplugin {plugin} failed to load: {error}" for plugin, error in plugins)
    return ValueError(f"ext_name {name!r} is neither an op nor an extension{hint}{broken}")
