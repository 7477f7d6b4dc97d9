"""flash-attn's function for decoding from a cache.

Pages are read in place. They are copied for `return_softmax_lse`, for several queries that are not
causal, and for over 16 queries if `k` has fewer tokens than `q`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader._dispatch.ops import kernel
from kernel_loader._dispatch.paged import has_paged_kernel
from kernel_loader.compat._arguments import check_tensors
from kernel_loader.compat.flash_attn._caches import Caches, Table
from kernel_loader.compat.flash_attn._options import score_options
from kernel_loader.compat.flash_attn._pages import check_table
from kernel_loader.compat.flash_attn._read_spans import ReadSpans
from kernel_loader.compat.flash_attn._unread_spans import UnreadSpans
from kernel_loader.extensions.core.arguments import INDEX_DTYPES, check_dtype, whole_number
from kernel_loader.extensions.core.waiting import may_wait_for, stays_unread

_TENSOR_NAMES = ("q", "k_cache", "v_cache", "k?", "v?", "rotary_cos?", "rotary_sin?")


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` to the caches in place, at `cache_seqlens`, and attend to the caches.

    `num_splits` tunes a GPU kernel and does not change the result. There is no backward pass.
    """
    check_tensors(_TENSOR_NAMES, q, k_cache, v_cache, k, v, rotary_cos, rotary_sin)
    added = _check_shapes(q, k_cache, v_cache, k, v)
    batch, queries = q.shape[:2]
    scores = score_options(softmax_scale, window_size, softcap, alibi_slopes)
    if added and not is_compiling():  # every argument is checked before the caches change
        kernel("flash_attention").select(
            q, k, v, causal=causal, return_lse=return_softmax_lse, **scores
        )
    caches = Caches(k_cache, v_cache, batch, _table(k_cache, batch, block_table, cache_batch_idx))
    if cache_seqlens is None and added:
        raise ValueError("cache_seqlens is needed to say where k and v go")
    starts = _checked(
        "cache_seqlens", caches.room if cache_seqlens is None else cache_seqlens, batch
    )
    firsts = _checked("cache_leftpad", 0 if cache_leftpad is None else cache_leftpad, batch)
    spans: ReadSpans | UnreadSpans
    if _leaves_unread(caches, starts, firsts):
        spans = UnreadSpans(caches, firsts, starts, added)
    else:
        spans = ReadSpans(caches, firsts, starts, added)

    if rotary_cos is not None or rotary_sin is not None:
        if k is None or rotary_cos is None or rotary_sin is None:
            raise ValueError("rotary_cos and rotary_sin need each other, and new k and v")
        if rotary_cos.dim() != 2 or rotary_cos.shape != rotary_sin.shape:
            shapes = f"{tuple(rotary_cos.shape)} and {tuple(rotary_sin.shape)}"
            raise ValueError(
                f"rotary_cos and rotary_sin have shapes {shapes}, need (positions, R/2)"
            )
        # With no order among the queries, flash-attn puts them all at the first new position.
        turned = queries if causal or scores["window"] is not None else min(queries, 1)
        cos, sin = spans.angles(rotary_cos, rotary_sin, max(turned, added))
        q = _rotate(q, cos[:, :turned], sin[:, :turned], rotary_interleaved)
        k = _rotate(k, cos[:, :added], sin[:, :added], rotary_interleaved)
    if k is not None and v is not None and added:
        spans.append(k, v)
    return spans.attend(q, causal, return_softmax_lse, scores)


def _check_shapes(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None
) -> int:
    """Returns how many tokens each sequence gains."""
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it needs four dimensions")
    if v_cache.shape[:3] != k_cache.shape[:3]:
        shapes = f"{tuple(v_cache.shape)}, but k_cache has {tuple(k_cache.shape)}"
        raise ValueError(f"v_cache has shape {shapes}")
    if k is None and v is None:
        return 0
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_dtype(name, new, (cache.dtype,))
        if new.shape[2:] != cache.shape[2:]:
            shapes = f"{tuple(new.shape)}, but {name}_cache has {tuple(cache.shape)}"
            raise ValueError(f"{name} has shape {shapes}")
    return k.shape[1]


def _checked(name: str, given: int | Tensor, batch: int) -> int | Tensor:
    """A position in each sequence, or one for all."""
    if isinstance(given, Tensor):
        check_dtype(name, given, INDEX_DTYPES)
        if given.shape != (batch,):
            raise ValueError(f"{name} has shape {tuple(given.shape)}, needs (B,) = ({batch},)")
        return given
    if (position := whole_number(name, given)) < 0:
        raise ValueError(f"{name} has a negative value, {position}")
    return position


def _table(
    cache: Tensor, batch: int, block_table: Tensor | None, rows: Tensor | None
) -> Table | None:
    """None if sequence `b` is row `b`. A chosen row is one block."""
    if block_table is not None:
        if rows is not None:
            raise ValueError("block_table and cache_batch_idx cannot be used together")
        table = Table("block_table", block_table)
    elif rows is not None:
        check_tensors(("cache_batch_idx",), rows)
        table = Table("cache_batch_idx", rows[..., None])
    elif cache.shape[0] < batch:
        raise ValueError(f"k_cache has batch size {cache.shape[0]}, but q has {batch}")
    else:
        return None
    check_table(table.name, table.blocks, cache, batch)
    return table


def _leaves_unread(caches: Caches, starts: int | Tensor, firsts: int | Tensor) -> bool:
    """With no kernel that reads the caches in place, a wait costs less than a copy of them."""
    blocks = None if caches.table is None else caches.table.blocks
    unread = [x for x in (starts, firsts, blocks) if isinstance(x, Tensor) and stays_unread(x)]
    if not unread or caches.batch == 0 or caches.room == 0 or caches.k.numel() == 0:
        return False
    return not may_wait_for(unread[0]) or has_paged_kernel(caches.k, caches.v)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    cos, sin = cos.expand(-1, x.shape[1], -1), sin.expand(-1, x.shape[1], -1)
    rotated: Tensor = kernel("rotary_embedding")(x, cos, sin, interleaved)
    return rotated.to(x.dtype)  # autocast may have widened it
