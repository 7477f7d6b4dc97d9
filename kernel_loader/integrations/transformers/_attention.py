"""The attention function that transformers calls."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader._mask_notes import note_on
from kernel_loader._ops import kernel
from kernel_loader._warn import warn_once
from kernel_loader.integrations.transformers._families import takes_sdpa_masks
from kernel_loader.integrations.transformers._masks import make_mask

NAME = "kernel_loader"  # transformers gives names with "flash", "sdpa" or "/" other meanings
# They change the result, and the kernel has no such option: a sink for each query, sparse blocks.
_UNSUPPORTED = ("sinks", "block_indices")


def register() -> None:
    """Make `attn_implementation="kernel_loader"` available to every model."""
    transformers.AttentionInterface.register(NAME, attention)
    transformers.AttentionMaskInterface.register(NAME, make_mask)


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `(B, H, S, D)`, and returns `(B, S, H, D)` and no weights."""
    _check_others(module, others)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    (batch, queries, _, _), (kv_batch, length, _, _) = q.shape, k.shape
    if batch != kv_batch:  # such as learned queries, which a whole batch shares
        q, k, v = (x.expand(max(batch, kv_batch), -1, -1, -1) for x in (q, k, v))

    keys, causal, window, mask = length, False, None, attention_mask
    if mask is None:
        if queries > 1 and _is_causal(module, is_causal):
            if queries <= length:  # top-left: any further keys are a static cache's empty slots
                keys, causal = queries, True
            else:
                mask = torch.ones(queries, length, dtype=torch.bool, device=q.device).tril()
    elif (pattern := note_on(mask)) is not None and mask.shape[2:] == (queries, length):
        keys, causal, window, mask = pattern
    if keys != length:
        k, v = k[:, :keys], v[:, :keys]
    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., :keys])
    if mask is not None and mask.is_floating_point() and mask.dtype != q.dtype:
        mask = mask.to(torch.promote_types(q.dtype, torch.float32))

    out = kernel("flash_attention")(
        q,
        k,
        v,
        attn_mask=mask,
        dropout_p=dropout,
        scale=scaling,
        causal=causal,
        window=window,
        softcap=softcap,
        sinks=s_aux,
    )
    return out.contiguous(), None


def _is_causal(module: Any, given: bool | None) -> bool:
    causal = getattr(module, "is_causal", None) if given is None else given
    if causal is None:  # SDPA takes that for causal, and eager attention for what the mask says
        causal = takes_sdpa_masks(type(getattr(module, "config", None)))
    return bool(causal)


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    bias = bias.contiguous()  # T5's has the heads innermost
    if mask is None:
        return bias
    return bias + mask if mask.is_floating_point() else torch.where(mask, bias, -torch.inf)


def _check_others(module: Any, others: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise ValueError(
                f'{type(module).__name__} passes {name}, which attn_implementation="{NAME}" '
                'cannot honour; use "eager"'
            )
    if others.get("output_attentions") and not is_compiling():
        message = f'attn_implementation="{NAME}" returns no weights for output_attentions=True'
        warn_once("output_attentions", f'{message}; use "eager" to see them')
