"""Our own Triton kernels for attention and its cache."""

from collections.abc import Iterator
from typing import Any

from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.refusal import Refusal

_SCORE_FEATURES = ("window", "softcap", "alibi", "sinks", "gqa")
_ABOVE_TORCH = 25


class FlashAttentionTritonExtension(TritonKernels):
    """It ranks below torch's fused kernels, but where it has been timed to beat them."""

    name = "flash_attention_triton"
    priority = 15
    head_dims = range(1, 257)
    features = (
        *_SCORE_FEATURES,
        *("causal", "bool_mask", "float_mask", "dropout", "return_lse", "packed", "padded"),
        *("value_dim", "empty", "backward"),
    )
    _module = "triton.launches"
    _only_launches = True

    def _call_refusals(self, call: Call, machine: Machine) -> Iterator[Refusal]:
        yield from super()._call_refusals(call, machine)
        if "padded" in call.features and "attn_mask" in call.options:
            yield Refusal("does not support a mask together with seq_len_info")

    def _priority_for(self, call: Call, machine: Machine) -> float:
        is_half_prefill = call.dtype != "float32" and call.size not in ("decode", "tiny")
        if call.device == "cuda" and is_half_prefill and "dropout" not in call.features:
            gpu = machine.device("cuda", call.device_index)
            is_hopper = gpu is not None and gpu.capability == (9, 0)
            if "window" in call.features or ("packed" in call.features and is_hopper):
                return _ABOVE_TORCH
        return super()._priority_for(call, machine)

    def _notes(self, call: Call, *args: Any, **options: Any) -> Iterator[str]:
        infos = (options.get("seq_len_info_q"), options.get("seq_len_info_kv"))
        has_gaps = any(info is not None and info.indices is not None for info in infos)
        if has_gaps and "padded" in call.features:  # other padding is skipped in place
            yield "copies the real tokens into packed sequences, and the result back"


class PagedAttentionTriton(TritonKernels):
    name = "paged_attention_triton"
    head_dims = FlashAttentionTritonExtension.head_dims
    features = _SCORE_FEATURES
    _module = "triton.cache_launches"
    _only_launches = True


class KvCacheWriteTriton(TritonKernels):
    name = "kv_cache_write_triton"
    features = ()
    _module = "triton.cache_launches"
