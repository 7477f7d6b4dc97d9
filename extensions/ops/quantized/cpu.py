"""The launches on quantized weights. Backward unpacks a slab of the weight at a time."""

import math

import torch
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.core.indices import OutOfRange
from kernel_loader.extensions.runtime.native import NativeLibrary
from kernel_loader.extensions.shared.blocks.formats import NUMBERS, PANEL_ROWS, Name
from kernel_loader.extensions.shared.blocks.weight import slabs
from kernel_loader.extensions.shared.products.onednn import onednn_product, onednn_wins


class QuantizedRows:
    _only_arranges = True

    def __init__(self, library: NativeLibrary) -> None:
        self._look_up = library.look_up

    def forward(self, ids: Tensor, packed: Tensor, format: Name, count: int, out: Tensor) -> None:
        try:
            self._look_up(ids, packed, NUMBERS[format], count, out)
        except ValueError as error:
            raise OutOfRange(f"{error}, which has {count} rows") from None


class QuantizedProduct:
    def __init__(self, library: NativeLibrary) -> None:
        self.forward, self._dequantize = library.forward, library.dequantize

    def backward(self, grad_out: Tensor, packed: Tensor, format: Name, inputs: int) -> Tensor:
        *leading, outputs = grad_out.shape
        grads = grad_out.reshape(math.prod(leading), outputs)
        total = grads.new_zeros((*leading, inputs), dtype=torch.float32)
        flat = total.view(len(grads), inputs)
        with without_autocast("cpu"), torch.no_grad():
            for panels, rows in slabs(outputs, inputs) if total.numel() else ():
                slab, part = packed[panels], grads[:, rows].float()
                values = total.new_empty(inputs, len(slab) * PANEL_ROWS)
                self._dequantize(packed=slab, format=NUMBERS[format], out=values)
                values = values[:, : part.shape[1]]
                if onednn_wins(part, values):
                    flat += onednn_product(part, values)
                else:
                    flat.addmm_(part, values.t())
            return total.to(grad_out.dtype)
