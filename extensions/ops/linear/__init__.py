"""A linear layer: `x @ weight.T + bias`."""

from collections.abc import Iterator
from types import ModuleType

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.core.refusal import Refusal
from kernel_loader.extensions.shared.products import host
from kernel_loader.extensions.shared.products.libraries import BELOW_TORCH, FloatProducts
from kernel_loader.op_builder.isa import architecture


class LinearCpu(FloatProducts):
    features = ("backward",)


class LinearOnednn(BuiltinExtension):
    """The float32 product of the oneDNN inside torch. Half dtypes are widened for it."""

    name = "linear_onednn"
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
        wins = call.size and host.this_host().onednn_wins(call.dtype, call.size)
        return self.priority if wins else BELOW_TORCH

    def _implementation(self) -> ModuleType:
        return self._import()


LINEAR = Op("linear", [LinearCpu, LinearOnednn], **family(__name__, autocast="lower", dtype_of="x"))
OPS = (LINEAR,)
