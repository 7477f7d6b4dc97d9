"""The base class of adapters to torch_npu's operators, for Ascend devices."""

from collections.abc import Collection
from typing import NoReturn

from kernel_loader.extensions.builtin_extension import BuiltinExtension
from kernel_loader.extensions.requirements import Accelerator, Package


class NpuExtension(BuiltinExtension):
    priority = 60
    devices: Collection[str] | None = ("npu",)
    dtypes: Collection[str] | None = ("float32", "bfloat16", "float16")
    _module = "npu"
    _self_checked = True
    _requires = (Package("torch_npu", module="torch_npu"), Accelerator("npu", "an Ascend NPU"))

    def build_aot(self) -> NoReturn:
        raise NotImplementedError(f"{self.name} is not built ahead of time; install torch_npu")

    def build_jit(self) -> NoReturn:
        raise NotImplementedError(f"{self.name} is not built just in time; install torch_npu")
