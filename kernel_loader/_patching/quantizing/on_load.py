"""Quantizing while a library loads floats, so that it never holds more than one float weight.

Each weight turns into the bytes that a quantized checkpoint would have held. `quantize` then takes
what is left, such as new heads, so the result is that of loading first.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from kernel_loader._patching.quantizing.checkpoints import Loading
from kernel_loader._patching.quantizing.choice import choose
from kernel_loader._patching.quantizing.heads import emphasis_from
from kernel_loader._patching.quantizing.rules import rules_of
from kernel_loader.extensions.runtime.pages import bytes_on_huge_pages
from kernel_loader.extensions.shared.blocks.encoding import encode
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.weight import slabs
from kernel_loader.nn._blocks import is_transposed
from kernel_loader.nn._stacks import Stack


class _Awaited(NamedTuple):
    layer: Module
    outline: Tensor  # its weight on the meta device
    format: str
    emphasis: Tensor | None


class LoadingFloats(Loading):
    def __init__(
        self,
        model: Module,
        recipe: str,
        skip: str | Iterable[str],
        read: Callable[[str], Tensor | None],
    ) -> None:
        """The model is on the meta device, with its weights tied. `read` gives a stored tensor."""
        super().__init__(model, {})
        choice = choose(model, recipe, skip, rules_of(model), before_loading=True)
        held: dict[Module, dict[str, _Awaited]] = {}  # by the names of a module's own parameters
        groups: dict[str, list[Any]] = choice.groups
        for key, group in groups.items():
            emphasis = None
            if norm := choice.norms.get(key):
                if (stored := read(norm.key)) is None or stored.shape != norm.weight.shape:
                    continue  # the head waits for its norm
                emphasis = emphasis_from(stored.to(norm.weight.dtype))
            for layer in group:
                is_stack = isinstance(layer, Stack)
                holder, own = (layer.holder, layer.parameter) if is_stack else (layer, "weight")
                held.setdefault(holder, {})[own] = _Awaited(
                    layer, layer.weight, choice.formats[key], emphasis
                )
        self.awaited = {
            f"{name}.{own}": awaited
            for name, module in model.named_modules(remove_duplicate=False)
            for own, awaited in held.get(module, {}).items()
        }

    def bytes_per_value(self, key: str) -> float:
        format = FORMATS[self.awaited[key].format]
        return format.size / format.values

    def converted(self, key: str, weight: Tensor) -> Tensor:
        """One that does not fit or is not finite stays as it is, and gets the usual error later."""
        if key not in self.awaited or weight.dtype is torch.uint8:  # it came in blocks
            return weight
        layer, outline, format, emphasis = self.awaited[key]
        if weight.shape != outline.shape:
            del self.awaited[key]
            return weight
        try:
            blocks = _encoded(_as_matrix(layer, weight), format, emphasis)
        except ValueError:
            return weight
        self.expected[layer] = key.removesuffix(".weight"), format, outline.dtype
        self._trim_now_and_then(weight)
        return blocks

    def finish(self, was_loaded: Callable[[Tensor], bool]) -> None:
        for layer in self.expected:
            if isinstance(layer, Stack):
                layer.weight = layer.holder._parameters[layer.parameter]
                layer.take_place()
        super().finish(was_loaded)


def _as_matrix(layer: Module, weight: Tensor) -> Tensor:
    if isinstance(layer, Stack):
        return layer._turned(weight).flatten(0, 1)
    return weight.t() if is_transposed(type(layer)) else weight


def _encoded(matrix: Tensor, format: str, emphasis: Tensor | None) -> Tensor:
    """On a CPU, in memory that the system gets back when the blocks have been packed."""
    (outputs, inputs), (values, size, *_) = matrix.shape, FORMATS[format]
    count = outputs * inputs // values * size
    flat = (
        bytes_on_huge_pages(count) if matrix.is_cpu else matrix.new_empty(count, dtype=torch.uint8)
    )
    blocks = flat.view(outputs, -1)
    for _, rows in slabs(outputs, inputs, matrix.device):
        blocks[rows] = encode(matrix[rows], format, emphasis).flatten(1)
    return blocks
