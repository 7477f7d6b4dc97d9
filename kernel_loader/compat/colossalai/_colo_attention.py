"""Shardformer's attention: masks are prepared once, then given to every layer.

ColossalAI's mask is aligned top-left for more than one query. Its SDPA backend follows that mask,
while its flash-attn backend ignores it and is bottom-right. Here a call is bottom-right if it has
one query, a `(B, Sk)` `q_padding_mask`, or keywords prepared for `(B, 1, Sk, Sk)`. So it is, in
both libraries, when one sequence's mask would take 10 GB and is left empty.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._dispatch.mask_notes import attach_note
from kernel_loader._dispatch.warn import warn_once
from kernel_loader.compat._arguments import check_tensors
from kernel_loader.compat.colossalai._attention_loaders import (
    FlashAttentionAdapter,
    FlashAttentionForFloatAndCustomMaskLoader,
    FlashAttentionLoader,
    FlashAttentionWithCustomMaskLoader,
    HeadsFirstAttention,
    same_positions,
)
from kernel_loader.extensions.core.modes import refuse_host_read
from kernel_loader.extensions.ops.attention.dense import both
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo

_LARGEST_MASK_BYTES = 10**10  # from here on, ColossalAI too gives an empty tensor in its place
_TOP_LEFT_WARNING = (
    "prepare_attn_kwargs aligns this causal mask top-left, so query 0 sees only key 0. If the "
    "queries follow cached tokens, pass a q_padding_mask of shape (B, Sk) that covers those too"
)


class AttnMaskType(enum.Enum):
    CUSTOM = 0
    PADDED = 1
    CAUSAL = 2
    PADDED_CAUSAL = 3


def invert_mask(mask: Tensor) -> Tensor:
    """From a float mask in which 1 attends, to an additive one: 0 there, else the lowest value."""
    if not isinstance(mask, Tensor) or not mask.is_floating_point():
        raise TypeError(f"mask must be a float tensor, not {getattr(mask, 'dtype', type(mask))}")
    return torch.zeros_like(mask).masked_fill_(mask != 1, torch.finfo(mask.dtype).min)


def get_pad_info(
    padding_mask: Tensor, invert: bool | None = False, return_indices: bool | None = True
) -> tuple[Any, ...]:
    """`max_seqlen`, `cu_seqlens` and `indices` of a `(B, S)` mask, whose nonzeros are real tokens.

    With `invert`, its zeros are.
    """
    check_tensors(("padding_mask",), padding_mask)
    info = SeqLenInfo.materialize(padding_mask == 0 if invert else padding_mask)
    return (info.max_seqlen, info.cu_seqlens, info.indices)[: 3 if return_indices else 2]


class ColoAttention:
    @staticmethod
    def prepare_attn_kwargs(
        shape_4d: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
        q_padding_mask: Tensor | None = None,
        kv_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        invert: bool = True,
    ) -> dict[str, Any]:
        """The keywords of `attention` for scores of shape `(B, 1, Sq, Sk)`.

        In a padding mask, nonzero is a real token. `kv_padding_mask` defaults to the queries'.
        A `(B, Sk)` `q_padding_mask` says that the queries follow cached tokens, which they all see.
        Otherwise causality is aligned top-left, but for a lone query, which sees every key.
        """
        if q_padding_mask is None and kv_padding_mask is None and not is_causal:
            return {}
        if len(shape_4d) != 4 or shape_4d[1] != 1:
            raise ValueError(f"shape_4d is {tuple(shape_4d)}, needs (B, 1, Sq, Sk)")
        batch, _, queries, keys = shape_4d
        given = [mask for mask in (q_padding_mask, kv_padding_mask) if mask is not None]
        check_tensors(("q_padding_mask?",), q_padding_mask)
        check_tensors(("kv_padding_mask?",), kv_padding_mask)
        for mask in given:
            refuse_host_read("a padding mask", mask)
        covers_keys = q_padding_mask is not None and q_padding_mask.shape == (batch, keys)
        cached = max(keys - queries, 0) if covers_keys or queries == 1 else 0

        keywords: dict[str, Any] = {"attention_mask_type": AttnMaskType.CAUSAL}
        visible = None
        if not is_causal or not all(mask.all() for mask in given):
            newest = _newest(q_padding_mask, queries)
            info_q = info_kv = _real_tokens("q_padding_mask", newest, batch, queries, device)
            if kv_padding_mask is not None or queries != keys:
                info_kv = _real_tokens("kv_padding_mask", given[-1], batch, keys, device)
            kind = AttnMaskType.PADDED_CAUSAL if is_causal else AttnMaskType.PADDED
            keywords["attention_mask_type"] = kind
            for side, info in (("q", info_q), ("kv", info_kv)):
                keywords[f"cu_seqlens_{side}"] = info.cu_seqlens
                keywords[f"max_seqlen_{side}"] = info.max_seqlen
                keywords[f"{side}_indices"] = info.indices
            visible = given[-1].to(device)[:, None, :] != 0

        with torch.inference_mode(False):
            mask = torch.empty(0, dtype=dtype, device=device)
            if queries * keys * dtype.itemsize < _LARGEST_MASK_BYTES:
                if is_causal:
                    everything = torch.ones(1, queries, keys, dtype=torch.bool, device=device)
                    visible = both(visible, everything.tril(cached))
                    if not is_compiling() and queries + cached < keys:
                        warn_once(_TOP_LEFT_WARNING, _TOP_LEFT_WARNING)
                assert visible is not None
                mask = invert_mask(visible.to(dtype)) if invert else visible.to(dtype)
                mask = mask.expand(batch, queries, keys)
            if invert:
                mask = mask.unsqueeze(1)
                indices = keywords.get("q_indices"), keywords.get("kv_indices")
                ends_together = cached and (queries == 1 or kv_padding_mask is None)
                if not is_causal or ends_together or same_positions(queries, keys, *indices):
                    attach_note(mask, (is_causal, *indices))  # the op's options say the same
        return {**keywords, "attention_mask": mask}

    @staticmethod
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None = None,
        attention_mask_type: AttnMaskType = AttnMaskType.CUSTOM,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        q_indices: Tensor | None = None,
        kv_indices: Tensor | None = None,
        dropout_p: float = 0.0,
        scale: float | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Attention over `(B, H, S, D)`. As in ColossalAI, further keywords have no effect."""
        kind = attention_mask_type
        if not isinstance(kind, AttnMaskType):
            raise TypeError(f"attention_mask_type must be this module's AttnMaskType, not {kind!r}")
        if isinstance(attention_mask, Tensor) and not attention_mask.is_floating_point():
            raise TypeError(f"attention_mask has dtype {attention_mask.dtype}; it must be additive")
        padding = {
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "max_seqlen_q": max_seqlen_q,
            "max_seqlen_kv": max_seqlen_kv,
            "q_indices": q_indices,
            "kv_indices": kv_indices,
        }
        padded = kind in (AttnMaskType.PADDED, AttnMaskType.PADDED_CAUSAL)
        if wrong := [name for name, value in padding.items() if (value is None) == padded]:
            verb = "needs" if padded else "does not take"
            raise ValueError(f"attention_mask_type {kind.name} {verb} {', '.join(wrong)}")

        loader: type[KernelLoader] = FlashAttentionLoader
        if getattr(q, "dtype", None) == torch.float32:
            loader = FlashAttentionForFloatAndCustomMaskLoader
        elif kind is AttnMaskType.CUSTOM and attention_mask is not None:
            loader = FlashAttentionWithCustomMaskLoader
        causal = kind in (AttnMaskType.CAUSAL, AttnMaskType.PADDED_CAUSAL)
        keywords = dict(padding, attention_mask=attention_mask, is_causal=causal)
        choice: tuple[Any, ...] = (loader, *loader.REGISTRY)
        attend: Any = _BUILT_IN if choice[1:] == (FlashAttentionAdapter,) else _best(*choice)
        out: Tensor = attend(q, k, v, dropout_p=dropout_p, scale=scale, **keywords)
        return out


_BUILT_IN = HeadsFirstAttention()


@functools.cache
def _best(loader: type[KernelLoader], *registered: object) -> Any:
    return loader().load()


def _newest(mask: Tensor | None, queries: int) -> Tensor | None:
    """Shardformer's models pass the mask of the cached tokens and the new ones together."""
    if mask is None or mask.dim() != 2 or mask.shape[1] <= queries:
        return mask
    return mask[:, mask.shape[1] - queries :]


def _real_tokens(
    name: str, mask: Tensor | None, batch: int, length: int, device: torch.device | str
) -> SeqLenInfo:
    if mask is not None and mask.shape != (batch, length):
        raise ValueError(f"{name} has shape {tuple(mask.shape)}, needs ({batch}, {length})")
    return SeqLenInfo.materialize(mask, (batch, length), device)
