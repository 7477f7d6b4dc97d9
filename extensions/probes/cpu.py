"""Each probe runs on all of torch's threads, and returns how much work it did."""

import torch
from torch import Tensor

from kernel_loader.extensions.native import NativeLibrary

LIBRARY = NativeLibrary()
_multiply_add = LIBRARY.function("multiply_add", tensors=1, scalars="qd")
_read = LIBRARY.function("read", tensors=2)

_NEGLIGIBLE = 1e-15  # leaves the sums as they are, and its square is still a normal number


def multiply_add(bfloat16_dot_products: bool) -> float:
    """Floating-point operations; none if this build lacks the instruction."""
    done = torch.zeros(1, dtype=torch.float64)
    _multiply_add((done,), bfloat16_dot_products, _NEGLIGIBLE)
    return float(done)


def read(memory: Tensor) -> float:
    """Bytes."""
    done = torch.zeros(1, dtype=torch.float64)
    _read((memory, done))
    return float(done)
