"""A GPU's kernels add a bias to the scores, so a mask is turned into one, once for a pass."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader._dispatch.mask_notes import once_for_a_pass
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.core.torch_private import functorch_active
from kernel_loader.extensions.ops.attention.adapters.bias import as_bias

# On AMD's, each call scans its mask for empty rows, which takes longer in a bias.
_GPUS = () if torch.version.hip else ("cuda",)


def for_every_layer(layer: Any, mask: Tensor, q: Tensor, keys: int) -> Tensor:
    """The bias of a bool mask, or the mask itself where that serves as well."""
    device = mask.device.type
    if device not in _GPUS or mask.dim() != 4 or is_traced() or functorch_active():
        return mask
    dtype = autocast_dtype(device) or q.dtype
    if q.dtype.itemsize > 4 or mask.shape[3] != keys:
        return mask
    return once_for_a_pass(mask, layer, dtype, lambda: as_bias(mask, dtype, keys, pad_rows=True))
