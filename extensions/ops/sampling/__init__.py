"""Choosing the next token from a model's logits."""

from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension


class SampleCpu(CpuExtension):
    name = "sample_cpu"
    features = ("empty",)


class SampleTriton(TritonKernels):
    name = "sample_triton"
    features = SampleCpu.features


SAMPLE = Op(
    "sample", [SampleTriton, SampleCpu], **family(__name__, dtype_of="logits", differentiable=False)
)
OPS = (SAMPLE,)
