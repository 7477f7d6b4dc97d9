"""ColossalAI's kernel loaders and `ColoAttention`, on any device."""

from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader.compat.colossalai._attention_loaders import (
    FlashAttentionDaoLoader,
    FlashAttentionForFloatAndCustomMaskLoader,
    FlashAttentionLoader,
    FlashAttentionWithCustomMaskLoader,
)
from kernel_loader.compat.colossalai._colo_attention import (
    AttnMaskType,
    ColoAttention,
    get_pad_info,
    invert_mask,
)
from kernel_loader.compat.colossalai._module_loaders import (
    CPUAdamLoader,
    FusedOptimizerLoader,
    InferenceOpsLoader,
    LayerNormLoader,
    MoeLoader,
    ScaledMaskedSoftmaxLoader,
    ScaledUpperTriangleMaskedSoftmaxLoader,
)

__all__ = [
    "AttnMaskType",
    "CPUAdamLoader",
    "ColoAttention",
    "FlashAttentionDaoLoader",
    "FlashAttentionForFloatAndCustomMaskLoader",
    "FlashAttentionLoader",
    "FlashAttentionWithCustomMaskLoader",
    "FusedOptimizerLoader",
    "InferenceOpsLoader",
    "KernelLoader",
    "LayerNormLoader",
    "MoeLoader",
    "ScaledMaskedSoftmaxLoader",
    "ScaledUpperTriangleMaskedSoftmaxLoader",
    "get_pad_info",
    "invert_mask",
]
