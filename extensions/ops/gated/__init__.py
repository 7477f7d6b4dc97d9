"""activation(gate) * up: `silu_and_mul` for SwiGLU, and `gelu_and_mul` for GeGLU."""

from kernel_loader.extensions.core.bases.npu import NpuExtension
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension


class SiluAndMulCpu(CpuExtension):
    name = "silu_and_mul_cpu"
    features = ("backward", "empty")


class SiluAndMulNpu(NpuExtension):
    name = "silu_and_mul_npu"
    features = ("backward", "subclass")


class GeluAndMulCpu(CpuExtension):
    name = "gelu_and_mul_cpu"
    features = ("backward", "empty", "tanh")


class SiluAndMulTriton(TritonKernels):
    name = "silu_and_mul_triton"
    features = SiluAndMulCpu.features
    _only_launches = True


class GeluAndMulTriton(TritonKernels):
    name = "gelu_and_mul_triton"
    features = GeluAndMulCpu.features
    _only_launches = True


_SHARED = family(__name__, autocast="promote")
SILU_AND_MUL = Op("silu_and_mul", [SiluAndMulTriton, SiluAndMulNpu, SiluAndMulCpu], **_SHARED)
GELU_AND_MUL = Op("gelu_and_mul", [GeluAndMulTriton, GeluAndMulCpu], **_SHARED)
OPS = (SILU_AND_MUL, GELU_AND_MUL)
