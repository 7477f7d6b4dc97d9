"""The base class of adapters to torch_npu's operators, for Ascend devices."""

import re
from collections.abc import Collection, Iterator
from typing import NoReturn

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.refusal import Refusal
from kernel_loader.extensions.core.requirements import Accelerator, Package

# The chips before Atlas A2, whose own are 910B1 to 910B4. A name that is not here counts as newer.
_OLDER_CHIP = re.compile(r"Ascend(910(Premium|Pro)?[AB]?|310.*)")
_EDGE_CHIP = re.compile(r"Ascend310(B.*)?")  # the vendor lists none of these operators for it


class NpuExtension(BuiltinExtension):
    priority = 60
    devices: Collection[str] | None = ("npu",)
    dtypes: Collection[str] | None = ("float32", "bfloat16", "float16")
    _module = "npu"
    _self_checked = True
    _requires = (Package("torch_npu", module="torch_npu"), Accelerator("npu", "an Ascend NPU"))

    def _call_refusals(self, call: Call, machine: Machine) -> Iterator[Refusal]:
        yield from super()._call_refusals(call, machine)
        # Judged by call, since asking for a chip's name starts the device.
        device = machine.device("npu", call.device_index) if call.device == "npu" else None
        if device is None or not _OLDER_CHIP.fullmatch(device.name):
            return
        lacks_bfloat16 = call.dtype == "bfloat16"
        if lacks_bfloat16 or _EDGE_CHIP.fullmatch(device.name) or not self._suits_older_chips(call):
            needs = "Atlas A2 (Ascend910B1) or newer for this call"
            yield Refusal(f"npu:{device.index} is {device}, needs {needs}")

    def _suits_older_chips(self, call: Call) -> bool:
        """Whether the first Ascend 910 and the 310P have the operator for this call."""
        return False

    def build_aot(self) -> NoReturn:
        raise NotImplementedError(f"{self.name} is not built ahead of time; install torch_npu")

    def build_jit(self) -> NoReturn:
        raise NotImplementedError(f"{self.name} is not built just in time; install torch_npu")
