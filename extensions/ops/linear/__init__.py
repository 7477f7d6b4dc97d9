"""A linear layer: `x @ weight.T + bias`."""

import os
from collections.abc import Iterator, Sequence
from types import ModuleType

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.bases.cpp import SOURCE_ROOT, StrPath
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.core.refusal import Refusal
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.extensions.shared.products import host
from kernel_loader.op_builder.isa import architecture

_BELOW_TORCH = -1


class LinearCpu(CpuExtension):
    name = "linear_cpu"
    features = ("backward",)
    _multiplies = "bfloat16"

    def sources_files(self) -> Sequence[StrPath]:
        methods = ("packed", "by_rows", "by_columns", "product")
        folder = os.path.join(SOURCE_ROOT, "shared", "csrc", "matmul")
        return [
            *(os.path.join(folder, f"{name}.cpp") for name in methods),
            *super().sources_files(),
        ]

    def _priority_for(self, call: Call, machine: Machine) -> float:
        loses = host.this_host().torch_wins(call.dtype, call.limit("shapes"), machine)
        return _BELOW_TORCH if loses else self.priority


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
        return self.priority if wins else _BELOW_TORCH

    def _implementation(self) -> ModuleType:
        return self._import()


LINEAR = Op("linear", [LinearCpu, LinearOnednn], **family(__name__, autocast="lower", dtype_of="x"))
OPS = (LINEAR,)
