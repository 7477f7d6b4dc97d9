"""The formulas, checks, outputs and gradients of `moe_dispatch` and `moe_combine`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES, INDEX_DTYPES, check_dtype
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.empty import zeros_from
from kernel_loader.extensions.core.indices import guarded
from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.core.rows import output_like
from kernel_loader.extensions.ops.experts import MOE_COMBINE, MOE_DISPATCH

_MOST_CAPACITY = 2**63 - 1
NO_SUCH_EXPERT = -2  # a position that `moe_combine` refuses
_is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


@MOE_DISPATCH.reference
def moe_dispatch(
    x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts copies of the tokens by expert, and returns `(rows, offsets, positions)`.

    `x` is `(tokens, width)`, and `expert_ids` is `(tokens, choices)`. Expert `e` gets
    `rows[offsets[e]:offsets[e + 1]]`. `positions` holds each choice's row, or -1 if its expert
    already had `capacity` rows.

    With a `capacity`, the call waits for the device. To compile it in one graph, set
    `torch._dynamo.config.capture_dynamic_output_shape_ops = True`.
    """
    expert_ids, bad = guarded("expert_ids", expert_ids, num_experts, "experts")
    ids = expert_ids.reshape(-1).long()
    offsets, positions, slots = sorted_by_expert(ids, num_experts)
    if capacity is not None:
        offsets, positions = within_capacity(ids, offsets, positions, capacity)
        slots = slots[positions[slots] >= 0]
    positions = positions.view(expert_ids.shape)
    if bad is not None:
        positions = positions.masked_fill(bad, NO_SUCH_EXPERT)
    tokens = slots.div(expert_ids.shape[1], rounding_mode="floor")
    return x.index_select(0, tokens), offsets, positions


def sorted_by_expert(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of flat int64 ids: the offsets, each id's position, and which id has each position."""
    offsets = _starts(ids.new_zeros(num_experts).scatter_add(0, ids, torch.ones_like(ids)))
    slots = ids.sort(stable=True).indices
    places = torch.arange(ids.shape[0], device=ids.device)
    return offsets, torch.empty_like(ids).scatter(0, slots, places), slots


def within_capacity(
    expert_ids: Tensor, offsets: Tensor, positions: Tensor, capacity: int
) -> tuple[Tensor, Tensor]:
    """The offsets and positions once each expert has dropped its rows past the capacity."""
    rank = positions - offsets[expert_ids]
    kept = _starts((offsets[1:] - offsets[:-1]).clamp(max=capacity))
    return kept, torch.where(rank < capacity, kept[expert_ids] + rank, -1)


def _starts(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


@MOE_COMBINE.reference
def moe_combine(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """Sums each token's `rows`, weighted, into `(tokens, width)`.

    `positions` and `weights` are `(tokens, choices)`. A position of -1 adds nothing.
    """
    positions, bad = guarded("positions", positions, rows.shape[0], "rows", skip=-1)
    if not _is_tracing() and (positions.numel() == 0 or rows.shape[1] == 0):
        return zeros_from((positions.shape[0], rows.shape[1]), rows.dtype, rows, weights)
    dropped = positions == -1
    weights = weights.masked_fill(dropped, 0)
    if bad is not None:
        weights = weights.masked_fill(bad, torch.nan)
    if is_traced() or rows.shape[0] == 0:  # a program may be given no rows
        padded = torch.cat([rows.new_zeros((1, rows.shape[1])), rows])
        return _weighted_sum(
            padded, positions + 1 if bad is None else (positions + 1) * ~bad, weights
        )
    # A weight of 0 would not hide another token's NaN, so a dropped choice reads one of the
    # token's own rows. That spares a pass over all that was read.
    own = positions.amax(1, keepdim=True)
    out = _weighted_sum(rows, torch.where(dropped, own.clamp(min=0), positions), weights)
    return out.masked_fill_(own < 0, 0)


def _weighted_sum(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    chosen = rows.index_select(0, positions.flatten()).view(*positions.shape, rows.shape[1])
    # One pass, but slow on a CPU, and an accelerator may round float32 factors.
    if not rows.is_cpu and weights.dtype == rows.dtype and rows.element_size() == 2:
        return torch.bmm(weights[:, None], chosen).squeeze(1)
    return (chosen * weights[..., None]).sum(1).to(rows.dtype)


@MOE_DISPATCH.check
def _check_routing(x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None) -> Facts:
    check_dtype("x", x, FLOAT_DTYPES)
    check_dtype("expert_ids", expert_ids, INDEX_DTYPES)
    if x.dim() != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be (tokens, width)")
    if expert_ids.dim() != 2 or expert_ids.shape[0] != x.shape[0]:
        raise ValueError(
            f"expert_ids has shape {tuple(expert_ids.shape)}; it must be ({x.shape[0]}, choices)"
        )
    if num_experts < 1:
        raise ValueError(f"num_experts is {num_experts}; it must be at least 1")
    if capacity is not None and capacity < 0:
        raise ValueError(f"capacity is {capacity}; it must be at least 0, or None")
    if capacity is not None and capacity > _MOST_CAPACITY:
        return Facts(values={"capacity": _MOST_CAPACITY})
    return Facts()


@MOE_COMBINE.check
def _check_mixing(rows: Tensor, positions: Tensor, weights: Tensor) -> None:
    check_dtype("rows", rows, FLOAT_DTYPES)
    check_dtype("positions", positions, INDEX_DTYPES)
    # Routers often work in another precision than the experts, and do under autocast.
    check_dtype("weights", weights, (rows.dtype, torch.float32, torch.bfloat16, torch.float16))
    if rows.dim() != 2:
        raise ValueError(f"rows has shape {tuple(rows.shape)}; it must be (rows, width)")
    if positions.dim() != 2:
        raise ValueError(
            f"positions has shape {tuple(positions.shape)}; it must be (tokens, choices)"
        )
    if weights.shape != positions.shape:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}; it must be {tuple(positions.shape)}, "
            "as positions"
        )


@MOE_DISPATCH.outputs("rows", "offsets", "positions")
def _dispatched(
    x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For tracers only: values decide how many rows are kept, so a launch makes its own outputs."""
    count = expert_ids.numel() if capacity is None else torch.library.get_ctx().new_dynamic_size()
    return x.new_empty((count, x.shape[1])), *empty_routing(expert_ids, num_experts)


def empty_routing(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    offsets = expert_ids.new_empty(num_experts + 1, dtype=torch.int64)
    return offsets, offsets.new_empty(expert_ids.shape)


@MOE_DISPATCH.outputs("grad_x", of="backward")
def _token_gradients(grad_rows: Tensor, positions: Tensor) -> Tensor:
    return _tokens(grad_rows, positions)


@MOE_DISPATCH.gradient
def _sum_of_copies(kernels: Any, grad_rows: Tensor, positions: Tensor) -> dict[str, Tensor]:
    if torch.is_grad_enabled():  # for a second derivative
        return {"x": moe_combine(grad_rows, positions, grad_rows.new_ones(positions.shape))}
    return {"x": kernels.backward(grad_rows, positions)[0]}


@MOE_COMBINE.outputs("out")
def _tokens(rows: Tensor, positions: Tensor) -> Tensor:
    return rows.new_empty((positions.shape[0], rows.shape[1]))


@MOE_COMBINE.outputs("grad_rows", "grad_weights", of="backward")
def _mixing_gradients(
    grad_out: Tensor, rows: Tensor, positions: Tensor, weights: Tensor, wants_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """That of the weights is float32, which autograd then casts."""
    grad_weights = weights.new_empty(weights.shape, dtype=torch.float32) if wants_weights else None
    return output_like(rows), grad_weights
