"""Surviving a release of transformers that has moved or dropped something that we use.

Each part of the integration is imported at its first use, so that import is its probe.
"""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from packaging.version import Version

from kernel_loader._dispatch.warn import warn_once

_OLDEST, _NEWEST_TESTED = (5, 27), (5, 27)


def check_version() -> None:
    version = transformers.__version__
    release = Version(version).release[:2]
    if release < _OLDEST:
        oldest = _dotted(_OLDEST)
        raise ImportError(
            f"kernel-loader needs transformers {oldest} or later, but {version} is "
            f'installed; run: pip install --upgrade "transformers>={oldest}"'
        )
    if release > _NEWEST_TESTED:
        warn_once(
            "a newer transformers",
            f"transformers {version} is newer than {_dotted(_NEWEST_TESTED)}, the last that was "
            "tested; a part that no longer fits it will say so and leave the stock code to run",
        )


def is_tested() -> bool:
    return Version(transformers.__version__).release[:2] <= _NEWEST_TESTED


def require(*names: str) -> None:
    """Raises `ImportError`, as an import would, unless each `"module:attribute.path"` exists."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except AttributeError:
            raise ImportError(f"there is no {name.replace(':', '.')}") from None


def argument(function: Callable[..., Any], name: str, /, *args: Any, **keywords: Any) -> Any:
    """What a call gives a parameter, wherever this release has put it. None if it gives nothing."""
    by_place = dict(zip(inspect.signature(function).parameters, args, strict=False))
    return keywords.get(name, by_place.get(name))


@contextlib.contextmanager
def steps_aside(consequence: str) -> Iterator[None]:
    """An import that fails in the block ends the block, with one warning."""
    try:
        yield
    except ImportError as error:
        warn_once(consequence, f"{consequence}, {_because_of(error)}")


@contextlib.contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """For imports that no stock code can stand in for."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{feature} is not available, {_because_of(error)}") from error


def _because_of(error: ImportError) -> str:
    return (
        f"because transformers {transformers.__version__} lacks something that it needs "
        f"({error}); upgrade kernel-loader, or install transformers {_dotted(_NEWEST_TESTED)}"
    )


def _dotted(release: tuple[int, int]) -> str:
    return ".".join(map(str, release))
