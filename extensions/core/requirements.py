"""What an extension needs of a machine, for `_Extension._requires`. Each prints as a phrase."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Device, Machine
from kernel_loader.extensions.core.refusal import Refusal

# MI200 to MI355, and RDNA 3 and 4: those of Triton, and of flash-attn's Composable Kernel build.
AMD_ARCHS = (
    *("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1102"),
    *("gfx1150", "gfx1151", "gfx1200", "gfx1201"),
)


def release(version: str) -> tuple[int, ...]:
    """Three numbers to compare versions by; a pre-release counts as its release."""
    found = re.match(r"\d+(\.\d+)*", version)
    numbers = tuple(map(int, found[0].split("."))) if found else ()
    return (*numbers, 0, 0, 0)[:3]


@dataclass(frozen=True)
class Package:
    """An installed distribution. Nothing is imported: a broken one shows when it is loaded."""

    distribution: str
    at_least: str | None = None
    below: str | None = None
    module: str | None = None  # top-level; finds a copy without metadata, such as a source tree
    fix: str | None = None  # by default, the pip command

    def unmet(self, machine: Machine, call: Call | None) -> Refusal | None:
        if call is not None:
            return None
        version = machine.package_version(self.distribution, self.module)
        fix = self.fix or f"pip install '{self}'"
        if version is None:
            return Refusal(f"package {self.distribution} is not installed", fix)
        if version and self.at_least and release(version) < release(self.at_least):
            needs = f"{self.at_least} or newer"
            return Refusal(f"{self.distribution} {version} is too old, needs {needs}", fix)
        if version and self.below and release(version) >= release(self.below):
            needs = f"one before {self.below}"
            return Refusal(f"{self.distribution} {version} is too new, needs {needs}", fix)
        return None

    def __str__(self) -> str:
        bounds = [self.at_least and f">={self.at_least}", self.below and f"<{self.below}"]
        return self.distribution + ",".join(filter(None, bounds))


@dataclass(frozen=True)
class Accelerator:
    """A device of one type. Given a call, the device that the call is on must suit."""

    type: str
    label: str  # such as "an Ascend NPU"
    archs: Collection[str] | None = None

    def unmet(self, machine: Machine, call: Call | None) -> Refusal | None:
        if type(self) is Accelerator and self.archs is None and machine.device_count(self.type):
            return None  # any will do, and asking which it is may start it
        if call is not None and (device := machine.device(call.device, call.device_index)):
            if device.type != self.type or self.suits(device):
                return None
            return Refusal(f"{device.type}:{device.index} is {device}, needs {self}")
        if error := machine.probe_error(self.type):
            fix = "repair or remove the device's package and its driver"
            return Refusal(f"looking for {self} failed: {error}", fix, broken=True)
        devices = machine.devices(self.type)
        if any(map(self.suits, devices)):
            return None
        found = ", ".join(dict.fromkeys(map(str, devices))) or f"no {self.type} device"
        return Refusal(f"found {found}, needs {self}", no_hardware=not devices)

    def suits(self, device: Device) -> bool:
        return self.archs is None or device.arch in self.archs

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class Gpu(Accelerator):
    """An NVIDIA GPU within a range of compute capabilities, or an AMD GPU if `amd` allows."""

    type: str = "cuda"
    label: str = ""
    at_least: tuple[int, int] = (0, 0)
    below: tuple[int, int] | None = None
    amd: Collection[str] | bool = False  # True for any, or names such as "gfx942"

    def suits(self, device: Device) -> bool:
        if device.capability is not None:
            too_new = self.below is not None and device.capability >= self.below
            return device.capability >= self.at_least and not too_new
        if isinstance(self.amd, bool):
            return self.amd and device.arch is not None
        return device.arch in self.amd

    def __str__(self) -> str:
        text = "an NVIDIA GPU"
        if any(self.at_least):
            text += " from sm{}{}".format(*self.at_least)
        if self.below:
            text += " before sm{}{}".format(*self.below)
        if self.amd:
            text += " or an AMD GPU"
            text += "" if isinstance(self.amd, bool) else f" ({', '.join(self.amd)})"
        return text
