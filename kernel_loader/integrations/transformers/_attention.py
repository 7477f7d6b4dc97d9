"""The attention function that transformers calls."""

from typing import Any

import transformers
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from kernel_loader._ops import kernel

NAME = "kernel_loader"


def register() -> None:
    """Make `attn_implementation="kernel_loader"` available to every model."""
    transformers.AttentionInterface.register(NAME, attention)
    transformers.AttentionMaskInterface.register(NAME, sdpa_mask)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    causal = given.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    causal = bool(causal) and mask is None and query.shape[2] > 1
    if causal:
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    if (bias := given.get("position_bias")) is not None:
        bias = bias[..., : key.shape[2]]
        if mask is not None:
            bias = bias + mask if mask.is_floating_point() else bias.where(mask, float("-inf"))
        mask = bias
    out = kernel("flash_attention")(
        *(x.transpose(1, 2) for x in (query, key, value)),
        attn_mask=mask,
        causal=causal,
        dropout_p=given.get("dropout", 0.0),
        scale=given.get("scaling"),
        softcap=given.get("softcap"),
        sinks=given.get("s_aux"),
    )
    return out, None
