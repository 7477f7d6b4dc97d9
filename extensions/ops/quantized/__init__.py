"""A linear layer whose weight is in one of GGUF's block formats."""

from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.products.libraries import BlockProducts


class QuantizedLinearCpu(BlockProducts):
    features = ("backward",)
    _wrapper = "QuantizedProduct"


QUANTIZED_LINEAR = Op(
    "quantized_linear", [QuantizedLinearCpu], **family(__name__, autocast="lower", dtype_of="x")
)
OPS = (QUANTIZED_LINEAR,)
