"""Several linear layers on one input, with the steps before and after them, in one call."""

from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.products.libraries import BothProducts


class FusedLinearCpu(BothProducts):
    name = "fused_linear_cpu"
    features = ("quantized",)


FUSED_LINEAR = Op(
    "fused_linear", [FusedLinearCpu], **family(__name__, autocast="lower", dtype_of="x")
)
OPS = (FUSED_LINEAR,)
