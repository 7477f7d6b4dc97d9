"""The three ops token by token, as their papers have them. This shares no code with ours."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor


def _sequences(x: Tensor, cu_seqlens: Tensor | None) -> Iterator[tuple[int, int, range]]:
    """Each one's number, row and tokens."""
    if cu_seqlens is None:
        yield from ((row, row, range(x.shape[1])) for row in range(x.shape[0]))
    else:
        pairs = enumerate(itertools.pairwise(cu_seqlens.tolist()))
        yield from ((number, 0, range(*pair)) for number, pair in pairs)


def _like(x: Tensor, tokens: list[Tensor]) -> Tensor:
    return torch.stack(tokens).view(x.shape).to(x.dtype) if tokens else x * 0


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    outputs = []
    for number, row, tokens in _sequences(x, cu_seqlens):
        seen = x.new_zeros(weight.shape) if state is None else state[number].clone()
        for t in tokens:
            seen = torch.cat([seen, x[row, t, :, None]], 1)
            out = (seen[:, -weight.shape[1] :] * weight).sum(1) + (0 if bias is None else bias)
            outputs.append(out * out.sigmoid() if activation else out)
            seen = seen[:, 1:]
        if state is not None:
            state[number] = seen
    return _like(x, outputs)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    beta_sigmoid: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> Tensor:
    heads, keys, outputs = v.shape[2], k.shape[3], []
    if qk_l2norm:
        q, k = (x / ((x * x).sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[2], 2)[..., None] for x in (q, k))
    if A_log is not None:
        g = -A_log.exp() * F.softplus(g if dt_bias is None else g + dt_bias)
    beta = beta.sigmoid() if beta_sigmoid else beta
    for number, row, tokens in _sequences(v, cu_seqlens):
        memory = v.new_zeros(heads, keys, v.shape[3]) if state is None else state[number].clone()
        for t in tokens:
            memory = memory * g[row, t, :, None, None].exp()
            error = v[row, t] - (memory * k[row, t]).sum(1)
            memory = memory + k[row, t] * (beta[row, t, :, None] * error)[:, None]
            outputs.append((memory * q[row, t]).sum(1) * (keys**-0.5 if scale is None else scale))
        if state is not None:
            state[number] = memory
    return _like(v, outputs)


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    A_is_log: bool = False,
) -> Tensor:
    heads, outputs = x.shape[2], []
    B, C = (each.repeat_interleave(heads // each.shape[2], 2)[..., None, :] for each in (B, C))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    dt = dt if dt_min is None else dt.clamp_min(dt_min)
    dt = (dt if dt_max is None else dt.clamp_max(dt_max))[..., None, None]
    A = (-A.exp() if A_is_log else A)[:, None, None]
    for number, row, tokens in _sequences(x, cu_seqlens):
        memory = x.new_zeros(*x.shape[2:], B.shape[-1]) if state is None else state[number].clone()
        for t in tokens:
            memory = memory * (A * dt[row, t]).exp() + dt[row, t] * x[row, t, ..., None] * B[row, t]
            out = (memory * C[row, t]).sum(-1)
            outputs.append(out if D is None else out + D[:, None] * x[row, t])
        if state is not None:
            state[number] = memory
    return _like(x, outputs)
