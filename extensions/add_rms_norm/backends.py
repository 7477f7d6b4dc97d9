"""The extensions of `add_rms_norm`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class AddRmsNormCpu(CpuExtension):
    name = "add_rms_norm_cpu"
    op = "add_rms_norm"
    features = ("backward", "empty", "mixed_dtypes")


class AddRmsNormReference(ReferenceExtension):
    name = "add_rms_norm_reference"
    op = "add_rms_norm"


EXTENSIONS = (AddRmsNormCpu, AddRmsNormReference)
