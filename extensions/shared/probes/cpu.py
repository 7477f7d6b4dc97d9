"""Each probe runs on all of torch's threads, and returns how much work it did."""

import torch
from torch import Tensor

from kernel_loader.extensions.runtime.native import NativeLibrary

_NEGLIGIBLE = 1e-15  # leaves the sums as they are, and its square is still a normal number


class Probing:
    def __init__(self, library: NativeLibrary) -> None:
        self._library = library

    def multiply_add(self, bfloat16_dot_products: bool) -> float:
        """Floating-point operations; none if this build lacks the instruction."""
        done = torch.zeros(1, dtype=torch.float64)
        self._library.multiply_add(
            done=done, bfloat16_dot_products=bfloat16_dot_products, factor=_NEGLIGIBLE
        )
        return float(done)

    def read(self, memory: Tensor) -> float:
        """Bytes."""
        done = torch.zeros(1, dtype=torch.float64)
        self._library.read(memory=memory, done=done)
        return float(done)
