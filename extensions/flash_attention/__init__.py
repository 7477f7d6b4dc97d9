"""Exact attention in linear memory."""

from kernel_loader.extensions.flash_attention.device_backends import (
    FlashAttentionNpuExtension,
    FlashAttentionXlaExtension,
)

__all__ = ["FlashAttentionNpuExtension", "FlashAttentionXlaExtension"]
