"""A test for hardware, apart from the test for a compiler, that subclasses can replace."""

from collections.abc import Iterator

from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.machine import Machine, this_machine
from kernel_loader.extensions.core.refusal import Refusal


class HardwareCheck(_Extension):
    """Overriding either name of the availability check replaces ours, which `super()` reaches."""

    def is_hardware_available(self) -> bool:
        if _overrides(self, "is_available") and not _overrides(self, "is_hardware_available"):
            return self.is_available()
        return not any(self._hardware_refusals(this_machine()))

    def is_available(self) -> bool:
        if _overrides(self, "is_hardware_available") and not _overrides(self, "is_available"):
            return self.is_hardware_available()
        return not any(self._hardware_refusals(this_machine()))

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        if not judges_hardware_itself(self):
            yield from self._hardware_refusals(machine)
        elif not self.is_hardware_available():
            yield Refusal("its hardware is not available", no_hardware=True)

    def _hardware_refusals(self, machine: Machine) -> Iterator[Refusal]:
        return self._unmet(machine, None)


def judges_hardware_itself(extension: _Extension) -> bool:
    return _overrides(extension, "is_hardware_available") or _overrides(extension, "is_available")


def _overrides(extension: _Extension, method: str) -> bool:
    ours = (getattr(_Extension, method), getattr(HardwareCheck, method))
    return getattr(type(extension), method) not in ours
