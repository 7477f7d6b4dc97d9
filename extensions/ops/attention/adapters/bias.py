"""A mask as torch's CUDA kernels take it: added to the scores, and in their dtype."""

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from kernel_loader.extensions.ops.attention.adapters.adapting import LARGEST_OFFSET, compact

_VECTOR = 8


def as_bias(mask: Tensor, dtype: torch.dtype, keys: int, pad_rows: bool) -> Tensor:
    """Only the keys are expanded. With `pad_rows`, each row starts on a whole vector."""
    if not is_compiling() and mask.dtype is dtype and mask.shape[3] == keys:
        steps = mask.stride()
        loose = mask.storage_offset() | (steps[0] | steps[1] | steps[2] if pad_rows else 0)
        if steps[3] == 1 and 0 not in steps and not loose % _VECTOR:  # as each layer's is
            return mask
    mask = compact(mask)
    if mask.dtype != dtype and mask.dtype != torch.bool:
        # A row that is far from zero throughout would lose its differences, or overflow.
        top = mask.amax(3, keepdim=True).nan_to_num(0, 0, 0)
        mask = (mask - top * (top.abs() > LARGEST_OFFSET)).to(dtype)
    if mask.shape[3] != keys:
        mask = mask.expand(-1, -1, -1, keys)
    if not is_loadable(mask, pad_rows):
        mask = mask.contiguous() if pad_rows else mask.clone(memory_format=torch.contiguous_format)
        mask = pad(mask, (0, _VECTOR - keys % _VECTOR)) if pad_rows else mask
    if mask.dtype == torch.bool:
        mask = torch.where(mask, mask.new_zeros((), dtype=dtype), -torch.inf)
    return mask[..., :keys]


def is_loadable(mask: Tensor, pad_rows: bool) -> bool:
    if is_compiling():  # a test of the length would fix the graph to it
        return False
    if mask.dtype == torch.bool:  # the conversion makes a dense tensor, in the same order
        in_order = all(mask.stride(3) < mask.stride(d) or mask.shape[d] == 1 for d in range(3))
        return mask.stride(3) == 1 and in_order and not (pad_rows and mask.shape[3] % _VECTOR)
    steps = [mask.stride(d) for d in range(3) if pad_rows and mask.shape[d] > 1]
    return mask.stride(3) == 1 and not any(n % _VECTOR for n in (mask.storage_offset(), *steps))
