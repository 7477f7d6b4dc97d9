"""Ways round the faults of flash-attn 2's kernels, which are also torch's flash kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernel_loader.extensions.ops.attention.unpad import Packing, Sequences

Results = tuple[Tensor, Tensor | None]


def longest_query(queries: Sequences, one_each: bool = False) -> int:
    """Given 1, the packed kernel takes every sequence to have exactly one query."""
    return 2 if queries.longest == 1 and not one_each else queries.longest


def true_lse(out: Tensor, lse: Tensor) -> Tensor:
    """The kernel gives +inf both for a row with no keys and for a row of NaN."""
    return torch.where(lse == torch.inf, out[..., 0].mT.float() * 0 - torch.inf, lse)


def attend_looking_ahead(
    attend: Callable[[Tensor, Tensor, Tensor, Packing | None], Results],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
) -> Results:
    """For a window that is not causal.

    The kernel takes a right side of Sk keys for unbounded, which is wrong when Sq > Sk. Its packed
    form reads Sk from the longest length, which may be larger than any sequence.
    """
    if packing is not None:
        queries, keys = packing
        keys = Sequences(keys.starts, max(queries.longest, keys.longest), keys.lengths)
        return attend(q, k, v, (queries, keys))
    (batch, rows), columns = q.shape[:2], k.shape[1]
    if rows <= columns:
        return attend(q, k, v, None)
    steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    packing = Sequences(steps * rows, rows, ()), Sequences(steps * columns, rows, ())
    out, lse = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), packing)
    if lse is not None:
        lse = lse.unflatten(1, (batch, rows)).transpose(0, 1)
    return out.unflatten(0, (batch, rows)), lse
