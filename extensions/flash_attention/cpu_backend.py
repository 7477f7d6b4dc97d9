"""The extension for our own CPU attention kernel."""

import os
from collections.abc import Sequence

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.cpp_extension import StrPath
from kernel_loader.extensions.cpu_extension import CpuExtension
from kernel_loader.extensions.machine import Machine

_SOURCES = os.path.join(os.path.dirname(os.path.realpath(__file__)), "csrc")
FORWARD_SOURCES = tuple(
    os.path.join(_SOURCES, f"{name}.cpp") for name in ("prefill", "decode", "problem", "forward")
)
HEAD_DIMS = range(1, 513)

# What torch's fused CPU kernel also does; for anything else it would be quadratic.
_FUSED_IN_TORCH = {"causal", "bool_mask", "float_mask", "gqa", "backward"}
_BELOW_SDPA = 10


class FlashAttentionCpu(CpuExtension):
    name = "flash_attention_cpu"
    op = "flash_attention"
    head_dims = HEAD_DIMS
    features = (
        *("causal", "bool_mask", "float_mask", "mask_grad", "dropout", "window", "softcap"),
        *("alibi", "sinks", "return_lse", "packed", "padded", "gqa", "value_dim", "empty"),
        "backward",
    )

    def sources_files(self) -> Sequence[StrPath]:
        return [os.path.join(_SOURCES, "backward.cpp"), *FORWARD_SOURCES]

    def _priority_for(self, call: Call, machine: Machine) -> float:
        """With AMX, torch multiplies large bfloat16 blocks faster than vector code can."""
        large = call.dtype == "bfloat16" and call.size in ("long", None)
        if large and _FUSED_IN_TORCH.issuperset(call.features) and machine.has_matrix_units:
            return _BELOW_SDPA
        return self.priority
