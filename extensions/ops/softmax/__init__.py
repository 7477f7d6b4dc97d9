"""The softmax of attention, with its scale and masks."""

from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.cpu import CpuExtension


class ScaledMaskedSoftmaxCpu(CpuExtension):
    name = "scaled_masked_softmax_cpu"
    features = ("backward", "empty", "causal", "bool_mask", "float_mask", "mask_grad")
    _wrapper = "Softmax"


class ScaledMaskedSoftmaxTriton(TritonKernels):
    name = "scaled_masked_softmax_triton"
    features = ScaledMaskedSoftmaxCpu.features


SOFTMAX = Op(
    "scaled_masked_softmax",
    [ScaledMaskedSoftmaxTriton, ScaledMaskedSoftmaxCpu],
    **family(__name__, dtype_of="x"),
)
OPS = (SOFTMAX,)
