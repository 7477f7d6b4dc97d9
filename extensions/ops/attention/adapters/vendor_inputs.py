"""Inputs as the kernels of flash-attn, xformers and torch need them, with the same result."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.hooks import unserializable_hook

from kernel_loader.extensions.ops.attention.adapters.adapting import (
    positive_scale,
    round_up,
    widen,
)

VECTOR = 8  # they load 16 bytes at a time, and do not check the address


class VendorInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float  # positive: they scale after masking with -inf and taking the maximum
    dropout_p: float  # below 1: they divide by what is kept
    value_dim: int
    drops_all: bool

    def finish(self, out: Tensor, aligns_gradient: bool = True) -> Tensor:
        """The caller's result, from the kernel's."""
        if aligns_gradient and out.requires_grad and not is_compiling():
            out.register_hook(align_gradient)
        if out.shape[-1] != self.value_dim:
            out = out[..., : self.value_dim]
        return (out * 0 if self.drops_all else out).contiguous()


def vendor_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    dropout_p: float,
    *,
    one_size: bool,
    expanded: bool = False,
) -> VendorInputs:
    """Heads are padded with zeros to whole vectors; with `one_size`, D and Dv to the larger."""
    dim, value_dim = q.shape[-1], v.shape[-1]
    q, scale = positive_scale(q, scale)
    width, value_width = (max(dim, value_dim),) * 2 if one_size else (dim, value_dim)
    width, value_width = round_up(width, VECTOR), round_up(value_width, VECTOR)
    if width != dim or value_width != value_dim:
        q, k, v = widen(q, width), widen(k, width), widen(v, value_width)
    q, k, v = aligned(q, expanded), aligned(k, expanded), aligned(v, expanded)
    drops_all = dropout_p == 1
    return VendorInputs(q, k, v, scale, 0.0 if drops_all else dropout_p, value_dim, drops_all)


def aligned(x: Tensor, expanded: bool = False) -> Tensor:
    """`x` itself if its rows are contiguous, on whole vectors and, unless `expanded`, distinct."""
    steps = x.stride()
    if is_compiling():
        fits = all([step % VECTOR == 0 and (expanded or step != 0) for step in steps[:-1]])
    else:  # the same, with the offset, in a third of the time
        fits = not (x.storage_offset() | steps[0] | steps[-2] | steps[-3]) % VECTOR
        fits = fits and (expanded or 0 not in steps)
    return x if fits and steps[-1] == 1 else x.clone(memory_format=torch.contiguous_format)


@unserializable_hook  # type: ignore[untyped-decorator]
def align_gradient(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else aligned(grad)
