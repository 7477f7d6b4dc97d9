"""What our CPU kernel saves for backward, as the `Softmax` of `sharded.blocks` and back."""

import torch
from torch import Tensor

_KEY_BLOCK = 96  # kKeyBlock of backward_task.h


class SavedSoftmax:
    """`saved` is each row's peak and norm, then for half types its unrounded output."""

    def __init__(self, k: Tensor, **inputs: object) -> None:
        self.allows_blocks = k.shape[1] > _KEY_BLOCK  # backward takes fewer keys for whole rows
        self._has_out = k.dtype != torch.float32

    def read(self, out: Tensor, saved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return saved[..., 2:] if self._has_out else out, saved[..., :1], saved[..., 1:2]

    def write(self, out: Tensor, peak: Tensor, norm: Tensor) -> Tensor:
        return torch.cat([peak.float(), norm, *[out] * self._has_out], -1)
