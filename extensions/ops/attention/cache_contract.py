"""`paged_attention` and `kv_cache_write`. Backends check the values of the indices.

Under autocast, new tensors take the cache's dtype. `k` and `v` may share memory with the caches.
Blocks that lie wholly before every query's window may hold anything, but their entries in the table
must be in range. Compiled and captured calls always check their indices on the device.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Finite,
    check_dtype,
    dtype_name,
)
from kernel_loader.extensions.core.autocast import Casts
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.ops.attention import KV_CACHE_WRITE, PAGED_ATTENTION
from kernel_loader.extensions.ops.attention.options import (
    AnyWindow,
    Window,
    attention_size,
    check_heads,
    per_head_floats,
    score_features,
)
from kernel_loader.extensions.shared.softcap import Softcap


@PAGED_ATTENTION.reference
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: Finite | None = None,
    window: AnyWindow | None = None,
    softcap: Softcap | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    check_indices: bool = True,
) -> Tensor:
    """Causal attention of new queries to a cache that is kept in blocks, for inference.

    The caches are `(blocks, block_size, Hkv, D)`. A row of `block_table` lists one sequence's
    blocks in order. `seq_lens` counts the new tokens too, and a length of 0 gives zeros. Slots past
    a length may hold anything. The other options are those of `flash_attention`.

    An index out of range raises `ValueError`. On a GPU that check waits for the device, so pass
    `check_indices=False` when serving. A bad index then fails an assertion on the device.
    """
    from kernel_loader.extensions.ops.attention import cache_reference  # a slow import

    return cache_reference.paged_attention(
        *(q, k_cache, v_cache, block_table, seq_lens, check_indices),
        scale=scale,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
    )


@PAGED_ATTENTION.autocast
def _query_to_the_cache(k_cache: Tensor) -> Casts:
    """Casting the caches instead would copy them whole."""
    return {"q": k_cache.dtype} if k_cache.dtype in FLOAT_DTYPES else {}


@PAGED_ATTENTION.check
def _check_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> Facts:
    check_dtype("q", q, FLOAT_DTYPES)
    check_caches(k_cache, v_cache)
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
    features = ["gqa"] if heads != kv_heads else []
    features += score_features(batch, heads, window, softcap, alibi_slopes, sinks)
    size = None if is_compiling() else attention_size(queries, block_table.shape[1] * block_size)
    return Facts(features, size, {"head_dims": (dim, v_cache.shape[3])}, _checked_on_a_cpu(q))


@PAGED_ATTENTION.steps
def _attend(
    kernels: Any,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    check_indices: bool,
) -> Tensor:
    tensors = (q, k_cache, v_cache, block_table, seq_lens, *per_head_floats(alibi_slopes, sinks))
    numbers = (window[0] if window else -1, scale, softcap or 0.0)
    out: Tensor = kernels.forward(*tensors, *numbers, check_indices and not is_traced())[0]
    return out


@PAGED_ATTENTION.outputs("out")
def _output(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    left: int,
    scale: float | None,
    softcap: float,
    check_indices: bool,
) -> Tensor:
    return q.new_empty(*q.shape[:3], v_cache.shape[3])


@KV_CACHE_WRITE.reference
def kv_cache_write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    check_indices: bool = True,
) -> None:
    """Copies `k` and `v`, each `(tokens, Hkv, D)`, into the caches of `paged_attention`.

    A token's slot is `block * block_size + offset`. A slot of -1 skips its token. If tokens share a
    slot, the last one wins.
    """
    from kernel_loader.extensions.ops.attention import cache_reference  # a slow import

    cache_reference.kv_cache_write(k, v, k_cache, v_cache, slots, check_indices)


@KV_CACHE_WRITE.autocast
def _tokens_to_the_cache(k_cache: Tensor) -> Casts:
    return {"k": k_cache.dtype, "v": k_cache.dtype} if k_cache.dtype in FLOAT_DTYPES else {}


@KV_CACHE_WRITE.check
def _check_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Facts:
    check_caches(k_cache, v_cache)
    check_dtype("slots", slots, INDEX_DTYPES)
    if slots.dim() != 1:
        raise ValueError(f"slots has shape {tuple(slots.shape)}, needs (tokens,)")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_dtype(name, new, (cache.dtype,))
        if new.shape != (slots.shape[0], *cache.shape[2:]):
            raise ValueError(
                f"{name} has shape {tuple(new.shape)}, but slots and {name}_cache need "
                f"(tokens, Hkv, D) = {(slots.shape[0], *cache.shape[2:])}"
            )
    return Facts(values=_checked_on_a_cpu(k))


@KV_CACHE_WRITE.steps
def _write(
    kernels: Any,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    check_indices: bool,
) -> None:
    """A launch cannot tell by itself that a compiled program runs it."""
    kernels.forward(k, v, k_cache, v_cache, slots, check_indices and not is_traced())


@KV_CACHE_WRITE.outputs(writes=["k_cache", "v_cache"])
def _no_output(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, check_indices: bool
) -> None:
    return None


def _checked_on_a_cpu(x: Tensor) -> dict[str, bool] | None:
    """It costs no wait there, so a backend that lacks the keyword can serve those calls too."""
    return {"check_indices": True} if x.is_cpu else None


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
