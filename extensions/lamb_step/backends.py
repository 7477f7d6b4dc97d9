"""The extensions of `lamb_step`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class LambStepCpu(CpuExtension):
    name = "lamb_step_cpu"
    op = "lamb_step"
    features = ()


class LambStepReference(ReferenceExtension):
    name = "lamb_step_reference"
    op = "lamb_step"


EXTENSIONS = (LambStepCpu, LambStepReference)
