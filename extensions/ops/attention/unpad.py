"""Any call as a dense or a packed one, for kernels that know only those two forms."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.modes import is_traced, wants_grad
from kernel_loader.extensions.ops.attention import reference
from kernel_loader.extensions.ops.attention.options import Window
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo

_UNBOUNDED = 1 << 30  # kernels add a window's side to a position in 32 bits


class Sequences(NamedTuple):
    """Packed sequences. `starts` are the int32 running totals, on the inputs' device."""

    starts: Tensor
    longest: int
    lengths: Iterable[int]  # may wait for the device


Packing = tuple[Sequences, Sequences]  # of the queries, and of the keys


def attend_dense_or_packed(
    attend: Callable[..., tuple[Tensor, Tensor | None]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    seq_len_info_q: SeqLenInfo | None = None,
    seq_len_info_kv: SeqLenInfo | None = None,
    **options: Any,
) -> Any:
    """Serve a call with `attend(q, k, v, packing, **options)`, which returns `(out, lse)`.

    `attend` gets 4-D inputs and no packing, or 3-D inputs and one. They are never empty, though a
    packed sequence may be. Its lse matters only if `return_lse` is among the options. It may leave
    the rows of spare tokens, those past the last total, unwritten.
    """
    infos = {"seq_len_info_q": seq_len_info_q, "seq_len_info_kv": seq_len_info_kv}
    inputs, packing, rows_q, spare = (q, k, v), None, None, None
    if seq_len_info_q is not None and seq_len_info_kv is not None:
        seq_len_info_q._guard("seq_len_info_q", q)
        if seq_len_info_kv is not seq_len_info_q or k.shape[-3] != q.shape[-3]:
            seq_len_info_kv._guard("seq_len_info_kv", k)
        if q.dim() == 4:
            rows_q, rows_k = _real_rows(seq_len_info_q, q), _real_rows(seq_len_info_kv, k)
            inputs = (_gather(q, rows_q), _gather(k, rows_k), _gather(v, rows_k))
        packing = _packing(seq_len_info_q, seq_len_info_kv, inputs[0], inputs[1])
        if seq_len_info_q._is_unread:
            spare = _spare_tokens(packing[0], inputs[0])
            inputs = (_without_gradient(inputs[0], spare), *inputs[1:])
        if seq_len_info_kv._is_unread and (wants_grad(k) or wants_grad(v)):
            spare_k = _spare_tokens(packing[1], inputs[1])
            keys, values = (_without_gradient(x, spare_k) for x in inputs[1:])
            inputs = (inputs[0], keys, values)
    if inputs[0].numel() == 0 or inputs[1].numel() == 0 or _has_no_room(packing):
        return reference.flash_attention(q, k, v, **infos, **options)
    out, lse = attend(*inputs, packing, **options)
    if not options.get("return_lse"):
        lse = None
    if spare is not None:  # kernels leave these rows unwritten
        out = out.masked_fill(spare[:, None, None], 0)
        lse = None if lse is None else lse.masked_fill(spare, -torch.inf)
    if rows_q is not None:
        batch = q.shape[:2]
        out = scatter_rows(out, rows_q, batch[0] * batch[1]).unflatten(0, batch)
        if lse is not None:
            lse = scatter_rows(lse.T, rows_q, batch[0] * batch[1], -torch.inf).unflatten(0, batch)
            lse = lse.mT.contiguous()
    return (out, lse) if options.get("return_lse") else out


def band(causal: bool, window: Window | None) -> Window:
    """Causality and the window as one pair of bounds."""
    left, right = window or (-1, -1)
    return left if left < _UNBOUNDED else -1, 0 if causal else right if right < _UNBOUNDED else -1


def row_runs(firsts: Tensor, lengths: Tensor, total: int) -> Tensor:
    """`lengths[n]` consecutive row numbers from each `firsts[n]`, with no wait for the device."""
    shifts = (firsts - lengths.cumsum(0) + lengths).repeat_interleave(lengths, output_size=total)
    return torch.arange(total, device=firsts.device) + shifts


def scatter_rows(values: Tensor, rows: Tensor, count: int, fill: float = 0.0) -> Tensor:
    return values.new_full((count, *values.shape[1:]), fill).index_copy_(0, rows, values)


def _real_rows(info: SeqLenInfo, padded: Tensor) -> Tensor:
    """Where the number of real tokens is unread, the padding follows them as spare tokens."""
    starts, indices = info._on(padded.device)
    if indices is not None:
        return indices.long()
    if info._is_unread:
        padding = torch.arange(padded.shape[1], device=padded.device) >= starts.diff()[:, None]
        return padding.flatten().to(torch.uint8).argsort(stable=True)
    firsts = torch.arange(padded.shape[0], device=padded.device) * padded.shape[1]
    lengths = starts.long().diff()
    if is_compiling():
        torch._assert_async((lengths <= padded.shape[1]).all(), "a sequence overruns its row")
    return row_runs(firsts, lengths, sum(info.seqlens))


def _gather(padded: Tensor, rows: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, rows)


def _packing(info_q: SeqLenInfo, info_kv: SeqLenInfo, q: Tensor, k: Tensor) -> Packing:
    sides = []
    for side, (info, packed) in enumerate(((info_q, q), (info_kv, k))):
        starts = info._on(packed.device)[0]
        if is_compiling() and not info._is_unread:  # the contract checks this only in eager mode
            torch._assert_async(starts[-1] == packed.shape[0], "the sequences overrun the tokens")
        if info_q._is_unread or info_kv._is_unread:
            lengths = _LengthsOnDemand((info_q, info_kv), (q.shape[0], k.shape[0]), side)
            sides.append(Sequences(starts, info.max_seqlen, lengths))
        else:
            sides.append(Sequences(starts, info.max_seqlen, info.seqlens))
    return sides[0], sides[1]


def _has_no_room(packing: Packing | None) -> bool:
    """Whether all the tokens of a side are spare ones, whatever its totals hold."""
    return packing is not None and any(s.longest == 0 or s.starts.shape[0] == 1 for s in packing)


def _spare_tokens(sequences: Sequences, packed: Tensor) -> Tensor:
    return torch.arange(packed.shape[0], device=packed.device) >= sequences.starts[-1]


def _without_gradient(packed: Tensor, spare: Tensor) -> Tensor:
    """Kernels leave the gradients of spare tokens unwritten."""
    if not wants_grad(packed):
        return packed
    rows = spare[:, None, None]
    if is_traced():
        return packed.masked_fill(rows, 0)
    alias = packed.view_as(packed)  # with no copy in the forward pass
    alias.register_hook(lambda grad: None if grad is None else grad.masked_fill(rows, 0))
    return alias


class _LengthsOnDemand:
    """One side's lengths, read when first iterated.

    Spare tokens come last, as two sequences: queries with no keys, and keys with no queries.
    """

    def __init__(
        self, infos: tuple[SeqLenInfo, SeqLenInfo], tokens: tuple[int, int], side: int
    ) -> None:
        self._infos, self._tokens, self._side = infos, tokens, side

    def __iter__(self) -> Iterator[int]:
        queries, keys = (n - sum(i.seqlens) for n, i in zip(self._tokens, self._infos, strict=True))
        yield from self._infos[self._side].seqlens
        if queries or keys:
            yield from ((queries, 0), (0, keys))[self._side]
