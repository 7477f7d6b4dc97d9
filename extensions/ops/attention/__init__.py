"""Exact attention in linear memory, and the paged cache that decoding reads."""

from kernel_loader.extensions.core.op import Op, family
from kernel_loader.extensions.ops.attention.adapters.device_backends import (
    FlashAttentionNpuExtension,
    FlashAttentionSdpa,
    FlashAttentionXlaExtension,
)
from kernel_loader.extensions.ops.attention.adapters.gpu_backends import (
    FlashAttentionDaoCudaExtension,
    FlashAttentionTorchCudaExtension,
    FlashAttentionXformersCudaExtension,
)
from kernel_loader.extensions.ops.attention.cpu import (
    FlashAttentionCpu,
    KvCacheWriteCpu,
    LatentAttentionCpu,
    PagedAttentionCpu,
)
from kernel_loader.extensions.ops.attention.triton import (
    FlashAttentionTritonExtension,
    KvCacheWriteTriton,
    PagedAttentionTriton,
)

FLASH_ATTENTION = Op(
    "flash_attention",
    [
        FlashAttentionCpu,
        FlashAttentionNpuExtension,
        FlashAttentionXlaExtension,
        FlashAttentionSdpa,
        FlashAttentionTorchCudaExtension,
        FlashAttentionDaoCudaExtension,
        FlashAttentionXformersCudaExtension,
        FlashAttentionTritonExtension,
    ],
    **family(__name__, dtype_of="q"),
    aliases={"attn_mask": "origin_attn_mask"},
    reference_cost="its memory grows with the square of the length",
)
PAGED_ATTENTION = Op(
    "paged_attention",
    [PagedAttentionCpu, PagedAttentionTriton],
    **family(__name__, contract=f"{__name__}.cache_contract", dtype_of="q"),
    reference_cost="it copies the cache and holds every score",
)
KV_CACHE_WRITE = Op(
    "kv_cache_write",
    [KvCacheWriteCpu, KvCacheWriteTriton],
    **family(__name__, contract=f"{__name__}.cache_contract", dtype_of="k"),
)
LATENT_ATTENTION = Op(
    "latent_attention",
    [LatentAttentionCpu],
    **family(__name__, contract=f"{__name__}.latent_contract", dtype_of="q"),
)
OPS = (FLASH_ATTENTION, PAGED_ATTENTION, KV_CACHE_WRITE, LATENT_ATTENTION)
