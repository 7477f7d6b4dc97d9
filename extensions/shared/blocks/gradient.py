"""The gradient of x in a product with a quantized weight on a CPU, a slab unpacked at a time."""

import math

import torch
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.runtime.native import NativeLibrary
from kernel_loader.extensions.shared.blocks.formats import PANEL_ROWS
from kernel_loader.extensions.shared.blocks.weight import slabs
from kernel_loader.extensions.shared.products.onednn import onednn_product, onednn_wins


def gradient_of_x(
    library: NativeLibrary, grad_out: Tensor, packed: Tensor, format: int, inputs: int
) -> Tensor:
    *leading, outputs = grad_out.shape
    grads = grad_out.reshape(math.prod(leading), outputs)
    total = grads.new_zeros((*leading, inputs), dtype=torch.float32)
    flat = total.view(len(grads), inputs)
    with without_autocast("cpu"), torch.no_grad():
        for panels, rows in slabs(outputs, inputs) if total.numel() else ():
            slab, part = packed[panels], grads[:, rows].float()
            values = total.new_empty(inputs, len(slab) * PANEL_ROWS)
            library.dequantize(packed=slab, format=format, out=values)
            values = values[:, : part.shape[1]]
            if onednn_wins(part, values):
                flat += onednn_product(part, values)
            else:
                flat.addmm_(part, values.t())
        return total.to(grad_out.dtype)
