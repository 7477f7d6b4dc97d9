"""The launch of `linear_onednn`.

It serves where `linear_cpu` cannot be built. On AMD with AVX-512, torch's MKL runs well below
oneDNN's speed. Where torch has no tuned half product, widening to float32 beats its fallback.
"""

import torch
from torch import Tensor

from kernel_loader.extensions.shared.products.onednn import onednn_product


def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() != 2 or x.shape[-1] != weight.shape[1] or x.dtype != weight.dtype:
        raise ValueError("weight must be (outputs, inputs), with the last size and dtype of x")
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != x.dtype):
        raise ValueError("bias must be (outputs,), with the dtype of x")
    out = onednn_product(x, weight, bias)
    # It may be a view of a matrix, and autograd forbids changing such an output in place.
    fresh: Tensor = torch.ops.aten._unsafe_view.default(out, out.shape)
    return fresh
