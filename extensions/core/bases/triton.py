"""The base class of extensions that are written in Triton."""

import sys
from collections.abc import Iterator
from typing import Any

from kernel_loader.extensions.core.bases.hardware_check import HardwareCheck
from kernel_loader.extensions.core.machine import Machine, this_machine
from kernel_loader.extensions.core.refusal import Refusal
from kernel_loader.op_builder.environment import read_switch


def launcher_refusals(machine: Machine) -> Iterator[Refusal]:
    """Triton builds the code that starts its kernels, in C. On Windows it brings a compiler."""
    if machine.platform != "linux" or not machine.device_count("cuda"):
        return
    knobs = sys.modules.get("triton.knobs")
    if read_switch("TRITON_INTERPRET", False) or (knobs and knobs.build.impl):
        return
    if missing := machine.lacks_for_c_modules:
        fix = "install gcc and Python's development package, or set CC"
        yield Refusal(f"Triton needs {missing} to build its launcher", fix)


class _TritonExtension(HardwareCheck):
    """Override `build_jit` or `load`, and import Triton there. It compiles and caches by itself."""

    support_jit = True

    def __init__(self, name: str | None = None, priority: int | None = None) -> None:
        super().__init__(name, priority=priority)

    def is_hardware_compatible(self) -> bool:
        """For ColossalAI's extensions, which call it from their own `is_available`."""
        return not any(self._hardware_refusals(this_machine()))

    def build_jit(self) -> Any:
        if type(self).load is _TritonExtension.load:
            raise NotImplementedError(f"{type(self).__name__} must define build_jit() or load()")
        return self.load()

    def load(self) -> Any:
        return self.build_jit()

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        yield from super()._machine_refusals(machine)
        if not read_switch("KERNEL_LOADER_JIT", True):
            yield Refusal("Triton compiles at run time, which KERNEL_LOADER_JIT=0 forbids")
        yield from launcher_refusals(machine)

    def _hardware_refusals(self, machine: Machine) -> Iterator[Refusal]:
        if machine.package_version("triton", module="triton") is None:
            yield Refusal("package triton is not installed", "pip install triton")
        has_gpu = machine.device_count("cuda") or machine.device_count("xpu")
        if not has_gpu and not read_switch("TRITON_INTERPRET", False):
            yield Refusal("no GPU is visible", no_hardware=True)
