"""Whether a cache can be read in place. The reference of `paged_attention` copies it whole."""

import functools

import torch
from torch import Tensor

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.arguments import static
from kernel_loader.extensions.core.refusal import NoKernelError
from kernel_loader.extensions.core.torch_private import constant_result


def has_paged_kernel(keys: Tensor, values: Tensor) -> bool:
    """For the device, dtype and head sizes of these."""
    return _has_kernel(keys.device, keys.dtype, static(keys.shape[-1]), static(values.shape[-1]))


@constant_result
def _has_kernel(device: torch.device, dtype: torch.dtype, dim: int, value_dim: int) -> bool:
    return _serves(kernel("paged_attention"), device, dtype, dim, value_dim)


@functools.lru_cache(maxsize=64)
def _serves(
    attention: Kernel, device: torch.device, dtype: torch.dtype, dim: int, value_dim: int
) -> bool:
    k, v = (torch.zeros(1, 1, 1, size, dtype=dtype, device=device) for size in (dim, value_dim))
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    try:
        name = attention.select(k, k, v, table, table[0], check_indices=False)
    except NoKernelError:
        return False
    return name != "paged_attention_reference"
