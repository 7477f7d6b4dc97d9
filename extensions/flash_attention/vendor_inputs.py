"""Inputs as flash-attn's and xformers' kernels need them, with the same result."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

_VECTOR = 8  # they load 16 bytes at a time, and do not check the address
_TINY = 1e-30  # a smaller scale may round to 0 in their float32


class VendorInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float  # positive: they scale after masking with -inf and taking the maximum
    dropout_p: float  # below 1: they divide by what is kept
    value_dim: int
    drops_all: bool

    def finish(self, out: Tensor) -> Tensor:
        """The caller's result, from the kernel's."""
        if out.requires_grad and not is_compiling():
            out.register_hook(lambda grad: None if grad is None else aligned(grad))
        if out.shape[-1] != self.value_dim:
            out = out[..., : self.value_dim]
        return (out * 0 if self.drops_all else out).contiguous()


def vendor_inputs(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, dropout_p: float, *, one_size: bool
) -> VendorInputs:
    """Heads are padded with zeros to whole vectors; with `one_size`, D and Dv to the larger."""
    dim, value_dim = q.shape[-1], v.shape[-1]
    if scale is None:
        scale = dim**-0.5
    elif abs(scale) < _TINY:
        q, scale = q * scale, 1.0
    elif scale < 0:
        q, scale = -q, -scale
    width, value_width = (max(dim, value_dim),) * 2 if one_size else (dim, value_dim)
    q, k, v = _widened(q, width), _widened(k, width), _widened(v, value_width)
    drops_all = dropout_p == 1
    return VendorInputs(q, k, v, scale, 0.0 if drops_all else dropout_p, value_dim, drops_all)


def aligned(x: Tensor) -> Tensor:
    """`x` itself if each of its rows is contiguous, distinct and starts on a whole vector."""
    fits = x.stride(-1) == 1 and (is_compiling() or x.storage_offset() % _VECTOR == 0)
    for stride in x.stride()[:-1]:
        fits = fits and stride != 0 and stride % _VECTOR == 0
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _widened(x: Tensor, width: int) -> Tensor:
    extra = -(-width // _VECTOR) * _VECTOR - x.shape[-1]
    return aligned(torch.nn.functional.pad(x, (0, extra)) if extra else x)
