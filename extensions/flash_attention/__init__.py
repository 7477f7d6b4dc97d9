"""The attention backends that users may subclass or configure."""

from kernel_loader.extensions.ops.attention.adapters.device_backends import (
    FlashAttentionNpuExtension,
    FlashAttentionXlaExtension,
)

__all__ = ["FlashAttentionNpuExtension", "FlashAttentionXlaExtension"]
