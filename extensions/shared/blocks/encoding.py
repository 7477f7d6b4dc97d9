"""From float32 groups of 32 to blocks, with the very bytes that GGUF's own tools write."""

from collections.abc import Callable

import torch
from torch import Tensor


def _q8_0(groups: Tensor) -> Tensor:
    scales = groups.abs().amax(-1, keepdim=True) / 127
    scaled = groups * _inverse(scales)
    whole = scaled.trunc()
    codes = whole + (2 * (scaled - whole)).trunc()  # halves go away from zero
    return _block(scales, codes.to(torch.int8).view(torch.uint8))


def _q4_0(groups: Tensor) -> Tensor:
    """The value of the greatest magnitude gets the code that has no opposite."""
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    codes = (groups * _inverse(scales) + 8.5).clamp(0, 15).to(torch.uint8)
    return _block(scales, codes[..., :16] + 16 * codes[..., 16:])


def _inverse(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num(0, 0, 0)


def _block(scales: Tensor, codes: Tensor) -> Tensor:
    return torch.cat([scales.half().contiguous().view(torch.uint8), codes], -1)


ENCODERS: dict[str, Callable[[Tensor], Tensor]] = {"q8_0": _q8_0, "q4_0": _q4_0}
