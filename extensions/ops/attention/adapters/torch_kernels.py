"""Which of torch's CUDA kernels are turned on, and the calls that they must not be given."""

import torch
from torch import Tensor

from kernel_loader.extensions.core.torch_private import (
    constant_result,
    cudnn_sdp_enabled,
    efficient_sdp_enabled,
    flash_sdp_enabled,
)
from kernel_loader.extensions.ops.attention.adapters import pieces
from kernel_loader.extensions.ops.attention.adapters.torch_limits import Reach

SWITCHES = {
    "flash": flash_sdp_enabled,
    "efficient": efficient_sdp_enabled,
    "cudnn": cudnn_sdp_enabled,
}


@constant_result
def is_enabled(kernel: str) -> bool:
    """By `sdpa_kernel`."""
    return SWITCHES[kernel]()


@constant_result
def flash_drops() -> bool:
    """`activate_flash_attention_impl` puts kernels without dropout behind the flash operators."""
    replacement = getattr(torch.nn.attention, "current_flash_attention_impl", None)
    return replacement is None or replacement() is None


def cudnn_is_wrong(
    reach: Reach, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, trains: bool
) -> bool:
    """Faults that torch may let through, and that a small trial would not show."""
    if any([x is not None and x.numel() >= pieces.OFFSETS for x in (q, k, v, mask)]):
        return True
    if trains and (mask is not None or not causal) and k.shape[1] % 128 == 64:
        return True  # NaN gradients where the scores are far below zero
    return not reach.cudnn_decodes and q.shape[1] == 1
