"""What a model library adds to `quantize`: the `RULES` in `integrations/<library>/quantized`."""

import contextlib
import functools
import importlib
import sys

from torch.nn import Linear, Module

from kernel_loader._patching.libraries import libraries_of
from kernel_loader.nn._stacks import Stack

_WITH_RULES = ("transformers", "diffusers", "sentence_transformers")


class QuantizingRules:
    """Each library overrides what it needs."""

    # The full names of its classes that compute nothing but the product, with their bias.
    # One that is no `torch.nn.Linear` holds its weight as (inputs, outputs).
    plain_linears: tuple[str, ...] = ()

    def keeps_floats_in(self, parent: Module) -> str | None:
        """Why the layers that are this module's children stay in floats, if they do."""
        return None

    def stacks_of(self, layer: Module) -> dict[str, Stack]:
        """New stand-ins for its experts' float matrices, by the names they would have in it."""
        return {}

    def check(self, model: Module) -> None:
        """Raises if it cannot be quantized. The model may only contain the library's own."""

    def mark(self, model: Module) -> None:
        """Runs after the layers are swapped."""


def rules_of(model: Module) -> list[QuantizingRules]:
    """Also readies each imported library to save a model of which this one is only a part."""
    for library in filter(sys.modules.get, _WITH_RULES):
        with contextlib.suppress(ImportError):
            _load(library)
    return [_load(library) for library in libraries_of(model) if library in _WITH_RULES]


def is_plain_linear(kind: type) -> bool:
    """Whether a library says so of its class."""
    library, name = kind.__module__.partition(".")[0], f"{kind.__module__}.{kind.__name__}"
    return library in _WITH_RULES and name in _load(library).plain_linears


def is_linear(kind: type) -> bool:
    return issubclass(kind, Linear) or is_plain_linear(kind)


@functools.cache
def _load(library: str) -> QuantizingRules:
    module = importlib.import_module(f"kernel_loader.integrations.{library}.quantized")
    rules: QuantizingRules = module.RULES
    return rules
