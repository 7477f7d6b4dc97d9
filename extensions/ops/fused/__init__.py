"""Several linear layers on one input, with the steps before and after them, in one call."""

from typing import Any

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.shared.products.libraries import BlockProducts, FloatProducts
from kernel_loader.op_builder.spec import BuildSpec


class FusedLinearCpu(FloatProducts):
    name = "fused_linear_cpu"
    features = ("quantized",)

    def build_aot(self) -> tuple[BuildSpec, ...]:
        return (*super().build_aot(), *BlockProducts().build_aot())

    def build_jit(self) -> Any:
        BlockProducts().build_jit()
        return super().build_jit()

    def _build_state(self) -> str | None:
        blocks = BlockProducts()._build_state()
        return blocks if blocks == "jit" else super()._build_state()

    def _priority_for(self, call: Call, machine: Machine) -> float:
        is_quantized = "quantized" in call.features
        return self.priority if is_quantized else super()._priority_for(call, machine)

    def _implementation(self) -> Any:
        libraries = super()._implementation(), BlockProducts()._implementation()
        return self._import().Products(*libraries)


FUSED_LINEAR = Op(
    "fused_linear", [FusedLinearCpu], **family(__name__, autocast="lower", dtype_of="x")
)
OPS = (FUSED_LINEAR,)
