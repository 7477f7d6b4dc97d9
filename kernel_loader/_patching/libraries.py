"""What a model library adds to `patch`: the `Rules` in `integrations/<library>/rules.py`.

They are found by the packages that a model's classes come from, and imported only then.
"""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch.nn import Module

LIBRARIES = ("transformers", "diffusers", "timm", "sentence_transformers")
Forward = Callable[..., Any]
_Kind = TypeVar("_Kind", bound=Module)


class Replacement(NamedTuple):
    """What the layers of a class run once they are patched."""

    forward: Forward
    ops: str  # for `describe`
    takes_any: bool = False  # else it takes one tensor, by place
    why_not: Callable[[Any], str | None] | None = None  # if neither it nor its parts run on ours


class Rules:
    """Each library overrides what it needs."""

    def patch(self, model: Module, fused_loss: bool) -> None:
        """Runs after the layers are patched. The model may only contain the library's own."""

    def unpatch(self, model: Module) -> None:
        """Runs before the layers are restored."""

    def before_unpickling(self) -> None:
        """Makes the process ready for a model that was saved with its patch."""

    def keeps_class(self, layer: Module) -> bool:
        """Whether the library goes by this module's very class, so that it must not change."""
        return False

    def reaches_replay(self, model: Module) -> bool:
        """Makes this module's calls go to its `Replay`, if it is a whole model of the library."""
        return False

    def replacement(self, stock: type[Module]) -> Replacement | None:
        """For a class that no recording would cover."""
        return None

    def calls_sdpa(self, layer: Module) -> bool:
        """Whether it may, by a way that its code does not show."""
        return False

    def unwrapped(self, stock: type[Module]) -> tuple[Forward, frozenset[str]] | None:
        """Its `forward` without wrappers that do nothing unless given one of these keywords."""
        return None

    def constant_tables(self) -> Iterable[Any]:
        """Global tables of functions or layers, in which a recorded layer may look things up."""
        return ()

    def status(self, layer: Module) -> str | None:
        """For `describe`: what the library's own switches do for this layer."""
        return None

    def other_rows(self, model: Module) -> Iterable[tuple[str, str]]:
        """For `describe`: the name and status of each part that is no layer."""
        return ()


def models_of(model: object) -> dict[str, Module]:
    """The model itself, named "", or each model of a pipeline by its name there."""
    if isinstance(model, Module):
        return {"": model}
    if isinstance(inner := getattr(model, "model", None), Module):
        return {"": inner}
    components = getattr(model, "components", None)
    if not isinstance(components, dict):
        kind = type(model).__name__
        raise TypeError(f"model must be a torch.nn.Module or a pipeline, not {kind}")
    return {name: part for name, part in components.items() if isinstance(part, Module)}


def outermost(module: Module, kind: type[_Kind]) -> Iterator[_Kind]:
    if isinstance(module, kind):
        yield module
    else:
        for child in module.children():
            yield from outermost(child, kind)


def libraries_of(model: Module) -> list[str]:
    """Those that define a class of any of its layers, or a base of one."""
    return _libraries({type(layer) for layer in model.modules()})


def rules_of(model: Module) -> list[Rules]:
    return _rules(libraries_of(model))


def rules_of_class(kind: type) -> list[Rules]:
    return _rules(_libraries([kind]))


def imported_rules() -> list[Rules]:
    return _rules(name for name in LIBRARIES if sys.modules.get(name))


def _libraries(kinds: Iterable[type]) -> list[str]:
    packages = {str(base.__module__).partition(".")[0] for kind in kinds for base in kind.__mro__}
    return [name for name in LIBRARIES if name in packages]


def _rules(libraries: Iterable[str]) -> list[Rules]:
    return [*map(_load, libraries)]


@functools.cache
def _load(library: str) -> Rules:
    package = f"kernel_loader.integrations.{library}"
    try:
        rules: Rules = importlib.import_module(f"{package}.rules").RULES
    except ImportError as error:
        if not (error.name or "").startswith(package):  # else the library needs no rules
            message = f"kernel-loader: only the general rules apply to {library}: {error}"
            warnings.warn(message, stacklevel=2)
        return Rules()
    return rules
