"""ColossalAI's kernel loaders and `ColoAttention`, on any device."""

from kernel_loader.compat.colossalai._attention_loaders import (
    FlashAttentionDaoLoader,
    FlashAttentionForFloatAndCustomMaskLoader,
    FlashAttentionLoader,
    FlashAttentionWithCustomMaskLoader,
)
from kernel_loader.compat.colossalai._colo_attention import AttnMaskType, ColoAttention, invert_mask
from kernel_loader.compat.colossalai._other_loaders import CPUAdamLoader, LayerNormLoader

__all__ = [
    "AttnMaskType",
    "CPUAdamLoader",
    "ColoAttention",
    "FlashAttentionDaoLoader",
    "FlashAttentionForFloatAndCustomMaskLoader",
    "FlashAttentionLoader",
    "FlashAttentionWithCustomMaskLoader",
    "LayerNormLoader",
    "invert_mask",
]
