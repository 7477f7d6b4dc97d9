"""The extensions of `cross_entropy`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class CrossEntropyCpu(CpuExtension):
    name = "cross_entropy_cpu"
    op = "cross_entropy"
    features = ("backward", "label_smoothing")


class CrossEntropyReference(ReferenceExtension):
    name = "cross_entropy_reference"
    op = "cross_entropy"


EXTENSIONS = (CrossEntropyCpu, CrossEntropyReference)
