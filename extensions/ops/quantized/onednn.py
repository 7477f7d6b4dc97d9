"""The product of torch's oneDNN in bfloat16, on a weight that is unpacked a slab at a time."""

import math

import torch
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.runtime.native import NativeLibrary
from kernel_loader.extensions.shared.blocks.formats import NUMBERS, PANEL_ROWS, Name
from kernel_loader.extensions.shared.blocks.gradient import gradient_of_x

_SLAB_VALUES = 1 << 22  # enough to keep every thread's tiles busy


class UnpackedProduct:
    def __init__(self, library: NativeLibrary) -> None:
        self._library = library

    def forward(
        self,
        x: Tensor,
        packed: Tensor,
        bias: Tensor | None,
        format: Name,
        outputs: int,
        inputs: int,
        out: Tensor,
    ) -> None:
        rows, panels = math.prod(x.shape[:-1]), max(_SLAB_VALUES // (PANEL_ROWS * inputs or 1), 1)
        with without_autocast("cpu"), torch.no_grad():
            x, flat = x.reshape(rows, inputs), out.view(rows, outputs)
            for first in range(0, len(packed), panels):
                slab = packed[first : first + panels]
                values = x.new_empty(inputs, len(slab) * PANEL_ROWS)
                self._library.dequantize(packed=slab, format=NUMBERS[format], out=values)
                own = slice(first * PANEL_ROWS, (first + panels) * PANEL_ROWS)
                values = values[:, : outputs - own.start]
                flat[:, own] = x @ values if bias is None else torch.addmm(bias[own], x, values)

    def backward(self, grad_out: Tensor, packed: Tensor, format: Name, inputs: int) -> Tensor:
        return gradient_of_x(self._library, grad_out, packed, NUMBERS[format], inputs)
