"""From the launches of attention and its cache to the fields of our C++ kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.ops.attention.cache_overlap import apart_from
from kernel_loader.extensions.ops.attention.cpu.saved_softmax import SavedSoftmax
from kernel_loader.extensions.runtime.native import NativeLibrary


class Attention:
    _SavedSoftmax = SavedSoftmax

    def __init__(self, library: NativeLibrary) -> None:
        self.forward, self._backward = library.forward, library.backward

    def backward(
        self, wants_mask: bool, wants_sinks: bool, scale: float | None, **inputs: Any
    ) -> tuple[Tensor | None, ...]:
        q, k, v, mask = (inputs[name] for name in ("q", "k", "v", "mask"))
        batch, queries, heads, _ = q.shape
        is_padded = inputs["starts_q"] is not None and not inputs["packed"]
        grad_q = q.new_zeros(q.shape) if is_padded else q.new_empty(q.shape)
        grad_k, grad_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
        grad_mask = sink_shares = None
        if wants_mask:
            long_sums = mask.numel() * 16 < batch * heads * queries * k.shape[1]
            wide = torch.float64 if long_sums else torch.float32
            grad_mask = mask.new_zeros(mask.shape, dtype=wide)
        if wants_sinks:
            sink_shares = q.new_zeros(batch, heads, queries, dtype=torch.float32)
        inputs.update(scale=math.nan if scale is None else scale, sink_shares=sink_shares)
        inputs.update(grad_q=grad_q, grad_k=grad_k, grad_v=grad_v, grad_mask=grad_mask)
        for unused in ("longest_q", "longest_k", "with_lse", "training"):
            del inputs[unused]
        self._backward(**inputs)
        return (
            grad_q,
            grad_k.to(k.dtype),
            grad_v.to(v.dtype),
            None if grad_mask is None else grad_mask.to(mask.dtype),
            None if sink_shares is None else sink_shares.double().sum((0, 2)).float(),
        )


class PagedAttention:
    """The same kernels, reading keys through the block table."""

    _only_arranges = True

    def __init__(self, library: NativeLibrary) -> None:
        self._forward = library.forward

    def forward(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        scale: float | None,
        check_indices: bool,  # the kernel always checks
        out: Tensor,
        **others: Any,
    ) -> None:
        if out.numel():
            scale = math.nan if scale is None else scale
            self._forward(q=q, k=k_cache, v=v_cache, out=out, scale=scale, **others)


class CacheWrite:
    _only_arranges = True

    def __init__(self, library: NativeLibrary) -> None:
        self._write = library.forward

    def forward(
        self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
    ) -> None:
        k, v, slots = apart_from(k_cache, v_cache, k, v, slots)
        self._write(k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)
