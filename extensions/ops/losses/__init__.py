"""`cross_entropy` of logits, and `linear_cross_entropy`, which never holds all the logits."""

from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension


class CrossEntropyCpu(CpuExtension):
    name = "cross_entropy_cpu"
    features = ("backward", "label_smoothing")
    _wrapper = "CrossEntropy"


class LinearCrossEntropyCpu(CpuExtension):
    name = "linear_cross_entropy_cpu"
    features = ("backward", "label_smoothing", "softcap", "logit_scale")
    _wrapper = "LinearCrossEntropy"


class CrossEntropyTriton(TritonKernels):
    name = "cross_entropy_triton"
    features = CrossEntropyCpu.features


class LinearCrossEntropyTriton(TritonKernels):
    name = "linear_cross_entropy_triton"
    features = LinearCrossEntropyCpu.features


CROSS_ENTROPY = Op(
    "cross_entropy", [CrossEntropyTriton, CrossEntropyCpu], **family(__name__, dtype_of="logits")
)
LINEAR_CROSS_ENTROPY = Op(
    "linear_cross_entropy",
    [LinearCrossEntropyTriton, LinearCrossEntropyCpu],
    **family(__name__, autocast="lower", dtype_of="hidden"),
)
OPS = (CROSS_ENTROPY, LINEAR_CROSS_ENTROPY)
