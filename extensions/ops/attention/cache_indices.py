"""What makes an index of the paged cache bad, and when the host may wait to find out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kernel_loader.extensions.core.indices import check_values, has_assertions
from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.core.waiting import is_stream_capturing

BAD_LENGTH = "seq_lens has a length that is negative, or more than block_table has room for"
SHORT_LENGTH = "seq_lens must include the new tokens in q"
BAD_BLOCK = "block_table names a block that the cache does not have"
BAD_SLOT = "slots must each be -1 or a slot that the cache has"


def may_wait(indices: Tensor, check_indices: bool) -> bool:
    """Whether readable indices are checked on the host, and not by an assertion on the device."""
    if indices.is_cuda:
        return check_indices and not is_stream_capturing("cuda")
    return check_indices or not has_assertions(indices.device.type)


def require(conditions: Mapping[str, Tensor], indices: Tensor, check_indices: bool) -> None:
    """Each condition, under its message, must hold everywhere. Good indices cost one wait."""
    if not can_read(indices):
        for message, holds in conditions.items():
            check_values(holds, message)
    elif may_wait(indices, check_indices):
        if not torch.cat([holds.flatten() for holds in conditions.values()]).all():
            raise ValueError(next(text for text, holds in conditions.items() if not holds.all()))
    else:
        for message, holds in conditions.items():
            torch._assert_async(holds.all(), message)
