"""`gelu_and_mul` through our C++ kernel."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.gated.kernels import define_gated_op
from kernel_loader.extensions.native import NativeLibrary

LIBRARY = NativeLibrary()
_op = define_gated_op("gelu_and_mul", LIBRARY)


def gelu_and_mul(gate: Tensor, up: Tensor, approximate: str = "none") -> Any:
    return _op(gate, up, 1 if approximate == "tanh" else 0)
