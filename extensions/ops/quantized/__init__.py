"""A linear layer whose weight is in one of GGUF's block formats."""

import os
from collections.abc import Sequence

from kernel_loader.extensions.core.bases.cpp import StrPath
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension


class QuantizedLinearCpu(CpuExtension):
    name = "quantized_linear_cpu"
    features = ("backward",)
    _wrapper = "QuantizedProduct"
    _multiplies = "bytes"

    def sources_files(self) -> Sequence[StrPath]:
        folder = os.path.dirname(os.path.realpath(__file__))
        return [*super().sources_files(), os.path.join(folder, "dequantize.cpp")]


QUANTIZED_LINEAR = Op(
    "quantized_linear", [QuantizedLinearCpu], **family(__name__, autocast="lower", dtype_of="x")
)
OPS = (QUANTIZED_LINEAR,)
