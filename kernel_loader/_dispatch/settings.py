"""A loader's settings, from its arguments or the environment."""

import difflib
import fnmatch
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernel_loader.op_builder.environment import read_switch, split_names

Patterns = str | Iterable[str] | None


@dataclass(frozen=True)
class Settings:
    prefer: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    strict: bool = False
    self_check: bool = True
    tuning: bool = True

    def preference(self, name: str) -> int:
        """The position of the first `prefer` pattern that matches; past the end if none does."""
        positions = (i for i, pattern in enumerate(self.prefer) if matches(name, pattern))
        return next(positions, len(self.prefer))

    def prefers(self, name: str) -> bool:
        return self.preference(name) < len(self.prefer)

    def disables(self, name: str) -> bool:
        return any(matches(name, pattern) for pattern in self.disable)


def matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name.lower(), pattern)


def read_settings(prefer: Patterns, disable: Patterns, strict: bool | None) -> Settings:
    """An argument that is not None replaces its environment variable."""
    if strict is not None and not isinstance(strict, bool):
        raise TypeError(f"strict must be True, False or None, not {type(strict).__name__}")
    return Settings(
        prefer=read_patterns("prefer", prefer),
        disable=read_patterns("disable", disable),
        strict=read_switch("KERNEL_LOADER_STRICT", False) if strict is None else strict,
        self_check=read_switch("KERNEL_LOADER_SELF_CHECK", True),
        tuning=read_switch("KERNEL_LOADER_TUNING", True),
    )


def read_patterns(argument: str, given: Patterns) -> tuple[str, ...]:
    if given is None:
        given = os.environ.get(f"KERNEL_LOADER_{argument.upper()}", "")
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for item in items:
        if not isinstance(item, str):
            raise TypeError(f"{argument} takes names or globs, not {type(item).__name__}")
    return tuple(pattern for item in items for pattern in split_names(item))


def unmatched_patterns(settings: Settings, names: Sequence[str]) -> Iterator[str]:
    """A message for each pattern that is likely a misspelling."""
    for setting, patterns in (("prefer", settings.prefer), ("disable", settings.disable)):
        for pattern in patterns:
            if not any(matches(name, pattern) for name in names):
                source = f"{setting} (KERNEL_LOADER_{setting.upper()})"
                yield f"{pattern!r} in {source} matches no extension{suggestion(pattern, names)}"


def suggestion(name: str, names: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), names)
    return f"; did you mean {' or '.join(nearest)}?" if nearest else ""
