"""Choosing the next token from a model's logits."""

from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension


class SampleCpu(CpuExtension):
    name = "sample_cpu"
    features = ("empty",)


SAMPLE = Op("sample", [SampleCpu], **family(__name__, dtype_of="logits", differentiable=False))
OPS = (SAMPLE,)
