"""The independent formula of a product with a quantized weight, and sample weights."""

import torch
from torch import Tensor

from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight

_DISTINCT_ROWS = 512  # drawing more would take longer than timing them


def textbook(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """Exact in float64. Other dtypes round x to int8, so that the tolerance allows for it."""
    values = weight.dequantize().cpu().to(torch.promote_types(x.dtype, torch.float32))
    wide = x.to(values.dtype)
    if x.dtype != torch.float64:
        groups = wide.detach().unflatten(-1, (x.shape[-1] // 32, 32))
        scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=2.0**-126)
        wide = wide + ((groups * scales.reciprocal()).round() * scales - groups).flatten(-2)
    product = wide @ values.T
    return (product if bias is None else product + bias).to(x.dtype)


def random_weight(draw: Draw, format: str, outputs: int, inputs: int) -> QuantizedWeight:
    """Every bit is random, but for the scales, which keep the weights near 1 / sqrt(inputs)."""
    values, size, place, decode = layout = FORMATS[format]
    rows, count, on_cpu = min(outputs, _DISTINCT_ROWS), inputs // values, Draw(0, torch.float16)
    on_cpu.generator = draw.generator
    blocks = on_cpu.integers(0, 256, rows, count, size).to(torch.uint8)
    if blocks.numel():
        scales = on_cpu(rows, count, (place.stop - place.start) // layout.scale_size)
        blocks[..., place] = layout.scale_bytes(scales)
        spread = decode(blocks).square().mean().sqrt() * inputs**0.5
        blocks[..., place] = layout.scale_bytes(scales.float() / spread)
    every = blocks.flatten(1).repeat(-(-outputs // _DISTINCT_ROWS) or 1, 1)[:outputs]
    return QuantizedWeight.from_gguf(every, format).to(draw.device)
