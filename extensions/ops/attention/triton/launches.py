"""From the launches of `flash_attention` to our Triton kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.ops.attention.triton.backward import backward_keys, backward_queries
from kernel_loader.extensions.ops.attention.triton.guards import check_sequences
from kernel_loader.extensions.ops.attention.triton.problem import (
    Options,
    Problem,
    Side,
    with_adjacent_columns,
)
from kernel_loader.extensions.shared.triton.launch import WITH_ASSERTIONS, launch


def forward(out: Tensor, lse: Tensor | None, saved: Tensor | None, **inputs: Any) -> None:
    queries, keys = _tokens(inputs, "q"), _tokens(inputs, "k")
    problem = _problem(queries, keys, inputs)
    real_out = queries.to_fill(out)
    real_lse = None if lse is None else queries.to_fill(lse, -torch.inf, dim=2)
    _guard_sequences(problem, real_out, real_lse)
    if saved is None and problem.is_decoding:
        problem.decode(real_out, real_lse)
    else:
        if saved is not None and queries.starts is not None:
            saved.zero_()  # tools that compare two runs would see its unwritten padding
        problem.prefill(real_out, real_lse, saved)
    queries.put_back(real_out, out)
    if lse is not None and real_lse is not None:
        queries.put_back(real_lse.mT, lse.mT, -torch.inf)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    saved: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_sinks: Tensor | None,
    **inputs: Any,
) -> None:
    queries, keys = _tokens(inputs, "q"), _tokens(inputs, "k")
    grad_out, out = with_adjacent_columns(queries.real(grad_out)), queries.real(out).contiguous()
    grad_lse = None if grad_lse is None else queries.real(grad_lse.mT).mT.contiguous()
    problem = _problem(queries, keys, inputs, grad_out)
    dq, dk, dv = queries.to_fill(grad_q), keys.to_fill(grad_k), keys.to_fill(grad_v)
    _guard_sequences(problem, dq, None, dk, dv)
    rows, heads, width = out.shape[0], problem.heads, out.shape[1]
    sink_shares = None if grad_sinks is None else saved.new_zeros(rows, heads, width)
    shared = (grad_out, *grad_out.stride()[:3], saved.new_empty(rows, heads, 3, width))
    problem.run(backward_queries, *shared, saved.contiguous(), out, grad_lse, dq, sink_shares)
    problem.run(backward_keys, *shared, dk, dv, over_keys=True)
    queries.put_back(dq, grad_q)
    keys.put_back(dk, grad_k)
    keys.put_back(dv, grad_v)
    if sink_shares is not None:
        torch.sum(sink_shares, (0, 2), out=grad_sinks)


class _SavedSoftmax:
    """See `sharded.blocks`. In memory, `saved` is `(B, H, 2, Sq)`: peak logits, log2 of totals."""

    allows_blocks = True

    def __init__(self, **inputs: Any) -> None:
        self._unit = _problem(_tokens(inputs, "q"), _tokens(inputs, "k"), inputs).scoring.unit

    def read(self, out: Tensor, saved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, queries, heads, _ = saved.shape
        planes = saved.flatten()[: batch * heads * 2 * queries].view(batch, heads, 2, queries)
        peak, log_total = planes.permute(0, 3, 1, 2).split(1, -1)
        return out, peak.double() * self._unit, torch.exp2(-log_total)

    def write(self, out: Tensor, peak: Tensor, norm: Tensor) -> Tensor:
        planes = torch.cat([(peak / self._unit).float(), -norm.log2()], -1)
        return planes.permute(0, 2, 3, 1).contiguous().view(planes.shape)


class _Tokens(NamedTuple):
    """The queries or the keys, of tensors that are `(B, S, ...)`.

    Kernels need a sequence's tokens side by side, so those with `indices` are copied to one row.
    """

    starts: Tensor | None
    indices: Tensor | None
    longest: int
    is_padded: bool

    def side(self, real: Tensor) -> Side:
        width = real.shape[1]
        if self.starts is None:
            return Side(width, width)
        is_packed = self.indices is not None or not self.is_padded
        return Side(width, min(self.longest, width), self.starts, is_packed)

    def real(self, x: Tensor) -> Tensor:
        return x if self.indices is None else x.flatten(0, 1).index_select(0, self.indices)[None]

    def to_fill(self, output: Tensor, padding: float = 0.0, dim: int = 1) -> Tensor:
        """Where a kernel writes this output, with tokens in `dim`. It visits only real ones."""
        if self.indices is not None:
            shape = output.shape
            return output.new_empty(1, *shape[1:dim], len(self.indices), *shape[dim + 1 :])
        return output.fill_(padding) if self.is_padded else output

    def put_back(self, real: Tensor, output: Tensor, padding: float = 0.0) -> None:
        if self.indices is not None:
            width = output.shape[1]
            output.fill_(padding)[self.indices // width, self.indices % width] = real[0]


def _tokens(inputs: dict[str, Any], name: str) -> _Tokens:
    starts = inputs[f"starts_{name}"]
    is_padded = starts is not None and not inputs["packed"]
    return _Tokens(starts, inputs[f"indices_{name}"], inputs[f"longest_{name}"], is_padded)


def _problem(
    queries: _Tokens, keys: _Tokens, inputs: dict[str, Any], grad_out: Tensor | None = None
) -> Problem:
    q = with_adjacent_columns(queries.real(inputs["q"]))
    k = with_adjacent_columns(keys.real(inputs["k"]))
    v = with_adjacent_columns(keys.real(inputs["v"]))
    options = Options._make([inputs[name] for name in Options._fields])
    return Problem(q, k, v, queries.side(q), keys.side(k), options, grad_out=grad_out)


def _guard_sequences(
    problem: Problem,
    like_q: Tensor,
    lse: Tensor | None,
    grad_k: Tensor | None = None,
    grad_v: Tensor | None = None,
) -> None:
    """The host may never have read the totals, and packed tokens may follow the last one."""
    queries, keys = problem.queries, problem.keys
    if queries.starts is None:
        return
    sizes = [0 if x is None else x.shape[2] * x.shape[3] for x in (like_q, grad_k, grad_v)]
    launch(
        check_sequences, (problem.gpu.processors,), like_q,
        queries.starts, queries.width, queries.longest, keys.starts, keys.width, keys.longest,
        problem.sequences, problem.heads, like_q, sizes[0], lse, grad_k, sizes[1], grad_v, sizes[2],
        queries.is_packed, keys.is_packed, **WITH_ASSERTIONS,
    )  # fmt: skip
