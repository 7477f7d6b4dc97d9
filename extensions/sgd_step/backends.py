"""The extensions of `sgd_step`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class SgdStepCpu(CpuExtension):
    name = "sgd_step_cpu"
    op = "sgd_step"
    features = ()


class SgdStepReference(ReferenceExtension):
    name = "sgd_step_reference"
    op = "sgd_step"


EXTENSIONS = (SgdStepCpu, SgdStepReference)
