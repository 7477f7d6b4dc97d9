"""The extensions of `gelu_and_mul`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class GeluAndMulCpu(CpuExtension):
    name = "gelu_and_mul_cpu"
    op = "gelu_and_mul"
    features = ("backward", "empty", "tanh")


class GeluAndMulReference(ReferenceExtension):
    name = "gelu_and_mul_reference"
    op = "gelu_and_mul"


EXTENSIONS = (GeluAndMulCpu, GeluAndMulReference)
