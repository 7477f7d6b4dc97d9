"""Our own CPU kernels for attention and its cache."""

import os
from collections.abc import Sequence

from kernel_loader.extensions.core.bases.cpp import StrPath
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.shared.cpu import CpuExtension

# What torch's fused CPU kernel also does; for anything else it would be quadratic.
_FUSED_IN_TORCH = {"causal", "bool_mask", "float_mask", "gqa", "backward"}
_BELOW_SDPA = 10


class _Cpu(CpuExtension):
    _module = "cpu.launches"
    _sources: Sequence[str]

    def sources_files(self) -> Sequence[StrPath]:
        folder = os.path.dirname(os.path.realpath(__file__))
        return [os.path.join(folder, f"{name}.cpp") for name in self._sources]


class _Attention(_Cpu):
    _library = "flash_attention_cpu"
    _sources = ("backward", "prefill", "decode", "problem", "forward")
    _multiplies = "bfloat16"
    _extra_isas = ("amx", "neon_bf16")
    head_dims = range(1, 513)


class FlashAttentionCpu(_Attention):
    name = "flash_attention_cpu"
    features = (
        *("causal", "bool_mask", "float_mask", "mask_grad", "dropout", "window", "softcap"),
        *("alibi", "sinks", "return_lse", "packed", "padded", "gqa", "value_dim", "empty"),
        "backward",
    )
    _wrapper = "Attention"

    def _priority_for(self, call: Call, machine: Machine) -> float:
        """With AMX, torch multiplies large bfloat16 blocks faster than vector code can.

        Our forward on AMX is ahead of torch's. Nothing is known of our backward there.
        """
        wide = "many_queries" in call.limit("shapes") and min(call.limit("head_dims")) >= 64
        large = call.dtype == "bfloat16" and (call.size in ("long", None) or wide)
        if large and _FUSED_IN_TORCH.issuperset(call.features) and machine.has_matrix_units:
            is_ahead = "backward" not in call.features and self._would_load("amx")
            return self.priority if is_ahead else _BELOW_SDPA
        return self.priority


class PagedAttentionCpu(_Attention):
    name = "paged_attention_cpu"
    features = ("window", "softcap", "alibi", "sinks", "gqa")
    _wrapper = "PagedAttention"


class KvCacheWriteCpu(_Cpu):
    name = "kv_cache_write_cpu"
    features = ()
    _sources = ("kv_cache_write",)
    _wrapper = "CacheWrite"


class LatentAttentionCpu(_Cpu):
    name = "latent_attention_cpu"
    features = ("quantized", "sinks")
    _sources = ("latent",)
