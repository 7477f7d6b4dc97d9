"""The extensions of `linear`."""

from collections.abc import Iterator

from kernel_loader.extensions.builtin_extension import BuiltinExtension, ReferenceExtension
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.linear import host
from kernel_loader.extensions.machine import Machine
from kernel_loader.extensions.refusal import Refusal
from kernel_loader.op_builder.isa import architecture


class LinearOnednn(BuiltinExtension):
    """The float32 product of the oneDNN inside torch. Half dtypes are widened for it."""

    name = "linear_onednn"
    op = "linear"
    priority = 30
    devices = ("cpu",)
    dtypes = ("float32", "bfloat16", "float16")
    features = ("backward",)
    _self_checked = True  # the entry point is private, so any torch release may change its meaning

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        if architecture() != "x86_64":
            yield Refusal(f"the CPU is {architecture()}, needs x86_64")
        elif problem := host.onednn_problem():
            yield Refusal(problem)

    def _priority_for(self, call: Call, machine: Machine) -> float:
        return self.priority if host.this_host().onednn_wins(call.dtype, call.size) else -1


class LinearReference(ReferenceExtension):
    name = "linear_reference"
    op = "linear"


EXTENSIONS = (LinearOnednn, LinearReference)
