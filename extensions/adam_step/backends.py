"""The extensions of `adam_step`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class AdamStepCpu(CpuExtension):
    name = "adam_step_cpu"
    op = "adam_step"
    features = ()


class AdamStepReference(ReferenceExtension):
    name = "adam_step_reference"
    op = "adam_step"


EXTENSIONS = (AdamStepCpu, AdamStepReference)
