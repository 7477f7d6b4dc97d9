"""The extensions of `layer_norm`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class LayerNormCpu(CpuExtension):
    name = "layer_norm_cpu"
    op = "layer_norm"
    features = ("backward", "empty", "mixed_dtypes")


class LayerNormReference(ReferenceExtension):
    name = "layer_norm_reference"
    op = "layer_norm"


EXTENSIONS = (LayerNormCpu, LayerNormReference)
