"""The two libraries of CPU products. Several ops share each, so that it is built once."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from kernel_loader.extensions.core.bases.cpp import SOURCE_ROOT, StrPath
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.shared.cpu import CpuExtension
from kernel_loader.extensions.shared.products import host
from kernel_loader.op_builder import isa as isas
from kernel_loader.op_builder.spec import BuildSpec

BELOW_TORCH = -1


class FloatProducts(CpuExtension):
    name = _library = "linear_cpu"
    _multiplies = "bfloat16"
    _extra_isas = ("neon_bf16",)

    def sources_files(self) -> Sequence[StrPath]:
        names = ("packed", "by_rows", "by_columns", "product", "linear")
        return _sources(os.path.join("csrc", "matmul"), names)

    def _priority_for(self, call: Call, machine: Machine) -> float:
        loses = host.this_host().torch_wins(call.dtype, call.limit("shapes"), machine)
        return BELOW_TORCH if loses else self.priority


class BlockProducts(CpuExtension):
    name = _library = "quantized_linear_cpu"
    _multiplies = "bytes"
    _extra_isas = ("amx", "avx512_vnni", "avx2_vnni", "neon_i8mm", "neon_dot")

    def sources_files(self) -> Sequence[StrPath]:
        return _sources("blocks", ("quantized_linear", "dequantize", "encoding", "search"))

    def _loses_to_onednn(self, call: Call, machine: Machine) -> bool:
        """On many rows, unpacking for torch's AMX beats our vector code."""
        if "very_many_rows" not in call.limit("shapes") or not machine.has_matrix_units:
            return False
        is_refused = sys.platform == "linux" and not isas.cpu_has("amx")  # to torch as well
        return not (is_refused or self._would_load("amx"))


class BothProducts(FloatProducts):
    """For float and quantized weights. The `Products` of its module is made with both libraries."""

    def build_aot(self) -> tuple[BuildSpec, ...]:
        return (*super().build_aot(), *BlockProducts().build_aot())

    def build_jit(self) -> Any:
        BlockProducts().build_jit()
        return super().build_jit()

    def _build_state(self) -> str | None:
        blocks = BlockProducts()._build_state()
        return blocks if blocks == "jit" else super()._build_state()

    def _priority_for(self, call: Call, machine: Machine) -> float:
        if "quantized" not in call.features:
            return super()._priority_for(call, machine)
        return BELOW_TORCH if BlockProducts()._loses_to_onednn(call, machine) else self.priority

    def _implementation(self) -> Any:
        libraries = super()._implementation(), BlockProducts()._implementation()
        return self._import().Products(*libraries)


def _sources(folder: str, names: Sequence[str]) -> list[str]:
    return [os.path.join(SOURCE_ROOT, "shared", folder, f"{name}.cpp") for name in names]
