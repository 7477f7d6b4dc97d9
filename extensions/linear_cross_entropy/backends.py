"""The extensions of `linear_cross_entropy`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class LinearCrossEntropyCpu(CpuExtension):
    name = "linear_cross_entropy_cpu"
    op = "linear_cross_entropy"
    features = ("backward", "label_smoothing")


class LinearCrossEntropyReference(ReferenceExtension):
    name = "linear_cross_entropy_reference"
    op = "linear_cross_entropy"


EXTENSIONS = (LinearCrossEntropyCpu, LinearCrossEntropyReference)
