"""ColossalAI's attention loaders, whose callable takes `(B, H, S, D)`."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._dispatch.mask_notes import note_on
from kernel_loader._dispatch.ops import kernel
from kernel_loader.compat._arguments import check_tensors
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.ops.attention.dense import real_tokens
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo

_OUR_NAMES = {"flash_attention_sdpa_cuda": "flash_attention_sdpa"}


class HeadsFirstAttention:
    """A `flash_attention` kernel, or the default one, behind ColossalAI's signature."""

    def __init__(self, attention: Kernel | None = None) -> None:
        self.attention = attention

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        scale: float | None = None,
        attention_mask: Tensor | None = None,
        is_causal: bool = False,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        q_indices: Tensor | None = None,
        kv_indices: Tensor | None = None,
    ) -> Tensor:
        check_tensors(("q", "k", "v", "attention_mask?"), q, k, v, attention_mask)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            if tensor.dim() != 4:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, needs (B, H, S, D)")
        info_q = _sequences("q", cu_seqlens_q, max_seqlen_q, q_indices)
        same = kv_indices is q_indices and cu_seqlens_kv is cu_seqlens_q
        info_kv = info_q if same else _sequences("kv", cu_seqlens_kv, max_seqlen_kv, kv_indices)
        if (info_q is None) != (info_kv is None):
            raise ValueError("cu_seqlens_q and cu_seqlens_kv must be given together")

        mask = attention_mask
        if mask is not None and mask.shape[0:1] == (0,):  # ColossalAI's stand-in for a huge mask
            mask = None
        if mask is not None and _only_repeats(mask, is_causal, q_indices, kv_indices):
            mask = None
        queries, keys = q.shape[2], k.shape[2]
        if queries < keys:  # Shardformer's Llama describes the cached tokens as queries too
            if mask is not None and mask.shape[-2:] == (keys, keys):
                mask = mask[..., keys - queries :, :]
            if info_kv is not None and same:
                info_kv._check_fits("kv_indices", "k", k.transpose(1, 2).shape)
                real = real_tokens(info_kv, keys, q.device)
                info_q = SeqLenInfo.materialize(real[:, keys - queries :])
        if (
            mask is not None
            and is_causal
            and not same_positions(queries, keys, q_indices, kv_indices)
        ):
            is_causal = False  # alignments differ here, and the mask says which is meant
        attention = kernel("flash_attention") if self.attention is None else self.attention
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out: Tensor = attention(q, k, v, info_q, info_kv, mask, dropout_p, scale, is_causal)
        return out.transpose(1, 2)


def _sequences(
    side: str, cu_seqlens: Tensor | None, longest: Any, indices: Tensor | None
) -> SeqLenInfo | None:
    if cu_seqlens is None and indices is None:
        return None
    if cu_seqlens is None or indices is None:
        raise ValueError(f"cu_seqlens_{side} and {side}_indices must be given together")
    return SeqLenInfo(indices=indices, max_seqlen=longest, cu_seqlens=cu_seqlens)


def _only_repeats(
    mask: Tensor, is_causal: bool, rows: Tensor | None, columns: Tensor | None
) -> bool:
    """Whether `prepare_attn_kwargs` made the mask from these very arguments."""
    note = note_on(mask)
    return bool(note) and note[0] == is_causal and note[1] is rows and note[2] is columns


def same_positions(queries: int, keys: int, rows: Tensor | None, columns: Tensor | None) -> bool:
    """Whether every way of aligning causality gives the same mask."""
    if queries != keys:
        return False
    return rows is None or columns is None or rows is columns or torch.equal(rows, columns)


class FlashAttentionAdapter(_Extension):
    """Every backend of the loader, chosen for each call. An added extension outranks it."""

    name = "flash_attention_kernel_loader"
    priority = 0

    def load(self) -> HeadsFirstAttention:
        return HeadsFirstAttention()


class _AttentionLoader(KernelLoader):
    def load(self, ext_name: str | None = None) -> Any:
        """The best of `REGISTRY`, one of them by name, or one backend of the loader by name."""
        loaded = super().load(_OUR_NAMES.get(ext_name, ext_name) if ext_name else None)
        if isinstance(loaded, Kernel):
            return HeadsFirstAttention(loaded)
        if isinstance(loaded, HeadsFirstAttention) and loaded.attention is None:
            return HeadsFirstAttention(KernelLoader(*self._given).load("flash_attention"))
        return loaded


class FlashAttentionLoader(_AttentionLoader):
    """Attention with no mask, causality or padding."""

    REGISTRY: ClassVar[list[type[_Extension]]] = [FlashAttentionAdapter]


class FlashAttentionDaoLoader(_AttentionLoader):
    """Attention that needs no dense mask; flash-attn serves it where that ranks first."""

    REGISTRY: ClassVar[list[type[_Extension]]] = [FlashAttentionAdapter]


class FlashAttentionWithCustomMaskLoader(_AttentionLoader):
    """Attention with any additive mask."""

    REGISTRY: ClassVar[list[type[_Extension]]] = [FlashAttentionAdapter]


class FlashAttentionForFloatAndCustomMaskLoader(_AttentionLoader):
    """Attention in float32, with any additive mask."""

    REGISTRY: ClassVar[list[type[_Extension]]] = [FlashAttentionAdapter]
