"""The extensions of `moe_dispatch`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class MoeDispatchCpu(CpuExtension):
    name = "moe_dispatch_cpu"
    op = "moe_dispatch"
    features = ("backward",)


class MoeDispatchReference(ReferenceExtension):
    name = "moe_dispatch_reference"
    op = "moe_dispatch"


EXTENSIONS = (MoeDispatchCpu, MoeDispatchReference)
