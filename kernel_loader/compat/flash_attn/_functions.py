"""flash-attn's functions for whole and for packed sequences."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader._dispatch.ops import kernel
from kernel_loader.compat._arguments import check_tensors
from kernel_loader.compat.flash_attn._options import integer, score_options
from kernel_loader.compat.flash_attn._pages import (
    check_table,
    sequences_and_positions,
    used_blocks,
)
from kernel_loader.extensions.core.modes import refuse_host_read
from kernel_loader.extensions.core.waiting import (
    check_without_waiting,
    may_wait_for,
    stays_unread,
)
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `(B, S, H, D)` inputs."""
    scores = score_options(softmax_scale, window_size, softcap, alibi_slopes)
    return _attend((q, k, v), dropout_p, causal, scores, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over `(tokens, H, D)` inputs. With `block_table`, k and v are paged caches."""
    check_tensors(("q", "k", "v"), q, k, v)
    if q.dim() != 3:
        raise ValueError(f"q has shape {tuple(q.shape)}, needs (tokens, H, D)")
    scores = score_options(softmax_scale, window_size, softcap, alibi_slopes)
    info_q = _sequences("q", cu_seqlens_q, max_seqlen_q, q.shape[0])
    if block_table is not None:
        k, v, info_k = _packed_pages(k, v, block_table, cu_seqlens_k, max_seqlen_k)
    elif k.dim() != 3:
        raise ValueError(f"k has shape {tuple(k.shape)}, needs (tokens, H, D) or a block_table")
    elif (
        cu_seqlens_k is cu_seqlens_q
        and _is_same(max_seqlen_k, max_seqlen_q)
        and k.shape[0] == q.shape[0]
    ):
        info_k = info_q
    else:
        info_k = _sequences("k", cu_seqlens_k, max_seqlen_k, k.shape[0])
    inputs = (q, k, v, info_q, info_k)
    return _attend(inputs, dropout_p, causal, scores, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func`, with q, k and v stacked as `(B, S, 3, H, D)`."""
    q, k, v = _unstack("qkv", qkv, 3, "B, S")
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func`, with k and v stacked as `(B, S, 2, H, D)`."""
    k, v = _unstack("kv", kv, 2, "B, S")
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func`, with q, k and v stacked as `(tokens, 3, H, D)`."""
    q, k, v = _unstack("qkv", qkv, 3, "tokens")
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func`, with k and v stacked as `(tokens, 2, H, D)`."""
    k, v = _unstack("kv", kv, 2, "tokens")
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def _attend(
    inputs: tuple[Any, ...],
    dropout_p: float,
    causal: bool,
    scores: dict[str, Any],
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if return_attn_probs and dropout_p:
        raise ValueError("return_attn_probs cannot be honoured with dropout: no backend keeps them")
    if deterministic:
        device, _, features = check_tensors(("q", "k", "v"), *inputs[:3])
        may_vary = device != "cpu" and "backward" in features
        if may_vary and not (device == "cuda" and torch.are_deterministic_algorithms_enabled()):
            mend = "; call torch.use_deterministic_algorithms(True)" if device == "cuda" else ""
            raise ValueError(
                f"deterministic=True cannot be honoured for gradients on {device}{mend}"
            )
    result = kernel("flash_attention")(
        *inputs, dropout_p=dropout_p, causal=causal, return_lse=return_attn_probs, **scores
    )
    # Without dropout, flash-attn too gives an empty tensor for the probabilities.
    return (*result, result[0].new_empty(0)) if return_attn_probs else result


def _is_same(first: Any, second: Any) -> Any:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    return first == second


def _sequences(side: str, cu_seqlens: Tensor, max_seqlen: Any, tokens: int) -> SeqLenInfo:
    """Of at most so many tokens. Those past the last total belong to no sequence."""
    unread = isinstance(cu_seqlens, Tensor) and stays_unread(cu_seqlens)
    if unread and isinstance(max_seqlen, Tensor) and not may_wait_for(max_seqlen):
        max_seqlen = tokens
    longest = None if max_seqlen is None else integer(f"max_seqlen_{side}", max_seqlen)
    try:
        if unread:
            if longest is None or (not is_compiling() and longest > tokens):
                longest = tokens
            return SeqLenInfo._unread(cu_seqlens, longest)
        refuse_host_read(f"cu_seqlens_{side}", cu_seqlens)
        info = SeqLenInfo(cu_seqlens=cu_seqlens, max_seqlen=longest)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise type(error)(f"cu_seqlens_{side} and max_seqlen_{side}: {error}") from None
    if (covered := sum(info.seqlens)) > tokens:
        raise ValueError(
            f"cu_seqlens_{side} covers {covered} tokens, but there is room for {int(tokens)}"
        )
    return info if covered == tokens else SeqLenInfo._unread(info.cu_seqlens, info.max_seqlen)


def _packed_pages(
    k_cache: Tensor, v_cache: Tensor, table: Tensor, cu_seqlens: Tensor, max_seqlen: Any
) -> tuple[Tensor, Tensor, SeqLenInfo]:
    """A copy of the sequences' keys and values, as `(tokens, Hkv, D)`."""
    check_tensors(("cu_seqlens_k",), cu_seqlens)
    batch = cu_seqlens.numel() - 1
    room = check_table("block_table", table, k_cache, batch)
    if v_cache.shape[:2] != k_cache.shape[:2]:
        raise ValueError(f"v has shape {tuple(v_cache.shape)}, but k has {tuple(k_cache.shape)}")
    info = _sequences("k", cu_seqlens, max_seqlen, batch * room)
    totals = info._on(table.device)[0]
    lengths, longest = totals.diff(), min(info.max_seqlen, room)
    check_without_waiting(
        lengths <= room, "a sequence has more tokens than block_table has room for"
    )
    table = used_blocks("block_table", table, k_cache, lengths)
    if stays_unread(cu_seqlens):
        info, tokens = SeqLenInfo._unread(totals, longest), batch * longest
    else:
        info, tokens = SeqLenInfo.from_lengths(info.seqlens), sum(info.seqlens)
    sequences, positions = sequences_and_positions(totals, tokens)
    positions, size = positions.clamp(0, room - 1), k_cache.shape[1]
    where = table[sequences.clamp(max=batch - 1), positions // size], positions % size
    return k_cache[where], v_cache[where], info


def _unstack(name: str, stacked: Tensor, count: int, leading: str) -> tuple[Tensor, ...]:
    check_tensors((name,), stacked)
    if stacked.dim() != len(leading.split(",")) + 3 or stacked.shape[-3] != count:
        shape = tuple(stacked.shape)
        raise ValueError(f"{name} has shape {shape}, needs ({leading}, {count}, H, D)")
    return stacked.unbind(-3)
