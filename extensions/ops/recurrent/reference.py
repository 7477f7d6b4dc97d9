"""The three ops' arithmetic in plain torch, which also gives their gradients."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.arguments import static
from kernel_loader.extensions.core.modes import refuse_host_read
from kernel_loader.extensions.core.rows import widened

# Given a batch's state or None, and its tensors of tokens: the output and the new state.
Advance = Callable[..., tuple[Tensor, Tensor]]

BOUNDS_RULE = "cu_seqlens must start at 0, never fall, and end at the number of tokens"
_CHUNK = 64


def over_sequences(
    advance: Advance, tokens: Sequence[Tensor], state: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor:
    """Writes the state last, so that an error leaves it as it was."""
    first = None if state is None else state.clone()  # autograd may save it
    if cu_seqlens is None:
        out, last = advance(first, *tokens)
    else:
        lengths = packed_lengths(cu_seqlens, tokens[0].shape[1])
        firsts = [None] * len(lengths) if first is None else first.split(1)
        parts = zip(lengths, firsts, *(each.split(lengths, 1) for each in tokens), strict=True)
        found = [advance(own, *part) if length else (None, own) for length, own, *part in parts]
        out = torch.cat([each for each, _ in found if each is not None], 1)
        last = out if state is None else torch.cat([own for _, own in found if own is not None])
    if state is not None:
        state.copy_(last)
    return out


def packed_lengths(cu_seqlens: Tensor, total: int) -> list[int]:
    refuse_host_read("cu_seqlens", cu_seqlens)
    bounds = cu_seqlens.tolist()
    lengths = [end - start for start, end in itertools.pairwise(bounds)]
    if bounds[0] != 0 or bounds[-1] != total or any(length < 0 for length in lengths):
        raise ValueError(BOUNDS_RULE)
    return lengths


def convolved(
    weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor | None, x: Tensor
) -> tuple[Tensor, Tensor]:
    length, (channels, width) = x.shape[1], weight.shape
    dtype = torch.promote_types(x.dtype, weight.dtype)
    inputs = x.mT if state is None else torch.cat([state, x.mT], -1)
    out = F.conv1d(
        inputs.to(dtype),
        weight.to(dtype)[:, None],
        None if bias is None else bias.to(dtype),
        padding=static(width) - 1 if state is None else 0,
        groups=channels,
    )
    out = out[..., :length] if state is None else out[..., -length:]
    return (F.silu(out) if silu else out).mT.to(x.dtype).contiguous(), inputs[..., length:]


def delta_decays(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    """As logarithms."""
    g = widened(g) if dt_bias is None else widened(g) + dt_bias
    return g if A_log is None else -widened(A_log).exp() * F.softplus(g)


def time_steps(
    dt: Tensor, bias: Tensor | None, softplus: bool, least: float | None, most: float | None
) -> Tensor:
    dt = widened(dt) if bias is None else widened(dt) + bias
    dt = F.softplus(dt) if softplus else dt
    return dt if least is None and most is None else dt.clamp(least, most)


def recurred(
    state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The formulas of chunks.h, on states of shape `(B, H, K, V)`. `beta` makes it the delta rule.

    Heads are split into `(G, H / G)`, so that those of one group share the products of q and k.
    """
    (batch, length, heads, values), (groups, keys) = v.shape, k.shape[2:]
    size = min(_CHUNK, length)

    def chunked(x: Tensor) -> Tensor:
        """`(chunks, B, G, H / G, tokens, width)`."""
        x = F.pad(x, (0, 0, 0, 0, 0, -length % size)) if length % size else x
        x = x.unflatten(2, (groups, -1)).unflatten(1, (-1, size))
        return x.permute(1, 0, 3, 4, 2, 5).contiguous()

    q, k, v, g = map(chunked, (q, k, v, g[..., None]))
    later = torch.ones(size, size, dtype=torch.bool, device=v.device).triu(1)
    # Sums of their own: a difference of running sums would cancel after a strong decay.
    spans = torch.where(later.mT, g, 0).cumsum(-2)
    decays, carried = spans.masked_fill(later, -torch.inf).exp(), g.cumsum(-2).exp()
    solving: Sequence[Tensor | None] = [None] * len(v)
    if beta is not None:
        beta, identity = chunked(beta[..., None]), torch.eye(size, dtype=v.dtype, device=v.device)
        system = (beta * k) @ k.mT * decays
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        solving = (inverse * beta.mT).unbind()
    if state is None:
        state = v.new_zeros(batch, heads, keys, values)
    state, outputs = state.unflatten(1, (groups, -1)), []
    tensors = (q, k, v, q @ k.mT * decays, carried, spans[..., -1, :, None].exp())
    for q_c, k_c, u, scores, c, remaining, solve in zip(
        *(each.unbind() for each in tensors), solving, strict=True
    ):
        if solve is not None:
            u = solve @ (u - (c * k_c) @ state)
        outputs.append((c * q_c) @ state + scores @ u)
        state = torch.addcmul((remaining * k_c).mT @ u, c[..., -1:, :], state)
    out = torch.cat([each.flatten(1, 2).transpose(1, 2) for each in outputs], 1)
    return out[:, :length], state.flatten(1, 2)
