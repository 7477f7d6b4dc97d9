"""The extensions of `moe_combine`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class MoeCombineCpu(CpuExtension):
    name = "moe_combine_cpu"
    op = "moe_combine"
    features = ("backward",)


class MoeCombineReference(ReferenceExtension):
    name = "moe_combine_reference"
    op = "moe_combine"


EXTENSIONS = (MoeCombineCpu, MoeCombineReference)
