"""The extensions of `silu_and_mul`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension
from kernel_loader.extensions.npu_extension import NpuExtension


class SiluAndMulCpu(CpuExtension):
    name = "silu_and_mul_cpu"
    op = "silu_and_mul"
    features = ("backward", "empty")


class SiluAndMulNpu(NpuExtension):
    name = "silu_and_mul_npu"
    op = "silu_and_mul"
    features = ("backward", "subclass")


class SiluAndMulReference(ReferenceExtension):
    name = "silu_and_mul_reference"
    op = "silu_and_mul"


EXTENSIONS = (SiluAndMulNpu, SiluAndMulCpu, SiluAndMulReference)
