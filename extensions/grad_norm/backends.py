"""The extensions of `grad_norm`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class GradNormCpu(CpuExtension):
    name = "grad_norm_cpu"
    op = "grad_norm"
    features = ()


class GradNormReference(ReferenceExtension):
    name = "grad_norm_reference"
    op = "grad_norm"


EXTENSIONS = (GradNormCpu, GradNormReference)
