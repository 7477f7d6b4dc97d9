"""The launches of `grouped_linear`, by the library that reads its kind of weight."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from kernel_loader.extensions.ops.experts.grouped.contract import counts_of
from kernel_loader.extensions.runtime.native import NativeLibrary
from kernel_loader.extensions.shared.blocks.formats import FLOATS
from kernel_loader.extensions.shared.blocks.gradient import gradient_of_x


class Products:
    _only_arranges = True

    def __init__(self, floats: NativeLibrary, blocks: NativeLibrary) -> None:
        self._floats, self._blocks = floats, blocks

    def kernel_for(self, inputs: Mapping[str, Any]) -> Callable[..., None]:
        return (self._floats if inputs["format"] == FLOATS else self._blocks).grouped

    def forward(self, out: Tensor, inputs: int, **others: Any) -> None:
        self.kernel_for(others)(**others, out=out)

    def backward(
        self,
        grad_out: Tensor,
        x: Tensor | None,
        weight: Tensor,
        offsets: Tensor,
        format: int,
        grad: Tensor,
    ) -> None:
        counts, experts, start = counts_of(offsets), len(offsets) - 1, 0
        panels = len(weight) // experts
        for expert in range(experts):
            rows = slice(start, start := start + counts.get(expert, 0))
            if x is not None and format == FLOATS:
                self._floats.forward(grad_out[rows].t(), x[rows].t(), None, grad[expert])
            elif expert in counts:
                packed = weight[expert * panels : (expert + 1) * panels]
                grad[rows] = gradient_of_x(
                    self._blocks, grad_out[rows], packed, format, grad.shape[1]
                )
        if format != FLOATS:
            grad[start:] = 0
