"""Any call as a dense or a packed one, for kernels that know only those two forms."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.flash_attention import reference
from kernel_loader.extensions.flash_attention.options import Window
from kernel_loader.extensions.flash_attention.seq_len_info import SeqLenInfo

_UNBOUNDED = 1 << 30  # kernels add a window's side to a position in 32 bits


class Sequences(NamedTuple):
    """Packed sequences. `starts` are the int32 running totals, on the inputs' device."""

    starts: Tensor
    longest: int
    lengths: Sequence[int]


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
    packed sequence may be. Its lse matters only if `return_lse` is among the options.
    """
    infos = {"seq_len_info_q": seq_len_info_q, "seq_len_info_kv": seq_len_info_kv}
    inputs, packing, rows_q = (q, k, v), None, None
    if seq_len_info_q is not None and seq_len_info_kv is not None:
        if q.dim() == 4:
            rows_q, rows_k = _real_rows(seq_len_info_q, q), _real_rows(seq_len_info_kv, k)
            inputs = (_gather(q, rows_q), _gather(k, rows_k), _gather(v, rows_k))
        packing = _sequences(seq_len_info_q, inputs[0]), _sequences(seq_len_info_kv, inputs[1])
    if inputs[0].numel() == 0 or inputs[1].numel() == 0:
        return reference.flash_attention(q, k, v, **infos, **options)
    out, lse = attend(*inputs, packing, **options)
    if rows_q is not None:
        batch = q.shape[:2]
        out = scatter_rows(out, rows_q, batch[0] * batch[1]).unflatten(0, batch)
        if lse is not None and options.get("return_lse"):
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
    if info.indices is not None:
        return info.indices.to(padded.device, torch.int64)
    firsts = torch.arange(padded.shape[0], device=padded.device) * padded.shape[1]
    lengths = info.cu_seqlens.to(padded.device, torch.int64).diff()
    if is_compiling():
        torch._assert_async((lengths <= padded.shape[1]).all(), "a sequence overruns its row")
    return row_runs(firsts, lengths, sum(info.seqlens))


def _gather(padded: Tensor, rows: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, rows)


def _sequences(info: SeqLenInfo, packed: Tensor) -> Sequences:
    starts = info.cu_seqlens.to(packed.device)
    if is_compiling():  # the contract checks this only in eager mode
        torch._assert_async(starts[-1] == packed.shape[0], "the sequences do not cover the tokens")
    return Sequences(starts, info.max_seqlen, info.seqlens)
