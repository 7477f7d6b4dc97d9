"""The extensions of `scaled_masked_softmax`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class ScaledMaskedSoftmaxCpu(CpuExtension):
    name = "scaled_masked_softmax_cpu"
    op = "scaled_masked_softmax"
    features = ("backward", "empty", "causal", "bool_mask", "float_mask", "mask_grad")


class ScaledMaskedSoftmaxReference(ReferenceExtension):
    name = "scaled_masked_softmax_reference"
    op = "scaled_masked_softmax"


EXTENSIONS = (ScaledMaskedSoftmaxCpu, ScaledMaskedSoftmaxReference)
