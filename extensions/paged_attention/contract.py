"""The signature and checks of `paged_attention`. Backends check the values of the indices."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_dtype,
    check_tensors,
    dtype_name,
    finite_number,
    static,
)
from kernel_loader.extensions.autocast import autocast_dtype
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.flash_attention.contract import attention_size
from kernel_loader.extensions.flash_attention.options import add_score_options, check_heads

_TENSOR_NAMES = ("q", "k_cache", "v_cache", "block_table", "seq_lens", "alibi_slopes?", "sinks?")


def bind(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Bound:
    device, index, features = check_tensors(
        _TENSOR_NAMES, q, k_cache, v_cache, block_table, seq_lens, alibi_slopes, sinks
    )
    check_dtype("q", q, FLOAT_DTYPES)
    check_caches(k_cache, v_cache)
    if autocast_dtype(device) is not None:
        q = q.to(k_cache.dtype)  # casting the caches instead would copy them whole
    check_dtype("q", q, (k_cache.dtype,))
    check_dtype("block_table", block_table, INDEX_DTYPES)
    check_dtype("seq_lens", seq_lens, INDEX_DTYPES)
    _, block_size, kv_heads, dim = k_cache.shape
    if q.dim() != 4 or q.shape[3] != dim:
        raise ValueError(f"q has shape {tuple(q.shape)}, needs (B, Sq, H, {dim}) to match k_cache")
    batch, queries, heads, _ = q.shape
    check_heads(heads, kv_heads, "k_cache")
    if block_table.dim() != 2 or block_table.shape[0] != batch:
        raise ValueError(
            f"block_table has shape {tuple(block_table.shape)}, needs ({batch}, blocks)"
        )
    if seq_lens.shape != (batch,):
        raise ValueError(f"seq_lens has shape {tuple(seq_lens.shape)}, needs ({batch},)")

    if heads != kv_heads:
        features.append("gqa")
    options: dict[str, Any] = {} if scale is None else {"scale": finite_number("scale", scale)}
    add_score_options(options, features, batch, heads, window, softcap, alibi_slopes, sinks)
    size = None if is_compiling() else attention_size(queries, block_table.shape[1] * block_size)
    dims = static(dim), static(v_cache.shape[3])
    call = Call(device, index, dtype_name(q), tuple(features), tuple(options), *dims, size)
    return call, (q, k_cache, v_cache, block_table, seq_lens), options


def check_caches(k_cache: Tensor, v_cache: Tensor) -> None:
    check_dtype("k_cache", k_cache, FLOAT_DTYPES)
    if v_cache.dtype != k_cache.dtype:
        raise TypeError(
            f"v_cache has dtype {dtype_name(v_cache)}, but k_cache has {dtype_name(k_cache)}"
        )
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if cache.dim() != 4 or 0 in cache.shape[1:]:
            raise ValueError(
                f"{name} has shape {tuple(cache.shape)}, needs (blocks, block_size, Hkv, D) "
                "with the last three at least 1"
            )
    if v_cache.shape[:3] != k_cache.shape[:3]:
        raise ValueError(
            f"v_cache has blocks, block size and heads {tuple(v_cache.shape[:3])}, "
            f"but k_cache has {tuple(k_cache.shape[:3])}"
        )


CONTRACT = Contract(
    "paged_attention", bind, reference_cost="it copies the cache and holds every score"
)
