"""The launches of `moe_dispatch` and `moe_combine` on a GPU. No sum's order is left to chance."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.indices import check_range
from kernel_loader.extensions.ops.experts import triton_kernels as kernels
from kernel_loader.extensions.ops.experts.contract import (
    empty_routing,
    sorted_by_expert,
    within_capacity,
)
from kernel_loader.extensions.shared.triton.launch import WITH_ASSERTIONS, launch
from kernel_loader.extensions.shared.triton.rows import Rows, coded, rows_of

_GROUP = 128  # the slots that one program ranks
_MOST_COUNTED_EXPERTS = 1024  # with more, the table of counts would cost more than torch's sort
_WIDEST = 2048
_WIDEST_FOR_DOTS = 8192  # a row that is split leaves partial sums


class _Dispatch:
    def forward(
        self, x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        _check_matrices(x, expert_ids)
        if len(x) != len(expert_ids):
            raise ValueError("expert_ids must have one row for each token")
        check_range("expert_ids", expert_ids, num_experts, "experts")
        ids, count = expert_ids.contiguous(), expert_ids.numel()
        offsets, positions = _route(ids, num_experts)
        if capacity is not None and capacity < count:
            offsets, positions = within_capacity(ids, offsets, positions, capacity)
            count = int(offsets[-1])
        rows, tiling = x.new_empty((count, x.shape[1])), rows_of(x, widest=_WIDEST)
        if count:
            layout = tiling.sizes, tiling.strides[0], coded(count), ids.shape[1]
            _launch(kernels.copy_to_rows, tiling, rows, x, positions, *layout)
        return rows, offsets, positions

    def backward(self, grad_rows: Tensor, positions: Tensor, grad_x: Tensor) -> None:
        _sum_rows(grad_x, grad_rows, positions, None)


def _route(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    slots = ids.numel()
    if num_experts > _MOST_COUNTED_EXPERTS or not slots:
        offsets, positions, _ = sorted_by_expert(ids.view(-1).long(), num_experts)
        return offsets, positions.view(ids.shape)
    offsets, positions = empty_routing(ids, num_experts)
    groups = -(-slots // _GROUP)
    counts = offsets.new_zeros(1 + num_experts * groups)
    arguments = positions, ids, coded(slots), coded(num_experts), _GROUP
    launch(kernels.count_groups, (groups,), ids, counts, *arguments, **WITH_ASSERTIONS)
    launch(kernels.place_groups, (groups,), ids, offsets, counts.cumsum(0), *arguments)
    return offsets, positions


class _Combine:
    def forward(self, rows: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None:
        check_range("positions", positions, len(rows), "rows", skip=-1)
        _sum_rows(out, rows, positions, weights)

    def backward(
        self,
        grad_out: Tensor,
        rows: Tensor,
        positions: Tensor,
        weights: Tensor,
        grad_rows: Tensor,
        grad_weights: Tensor | None,
    ) -> None:
        """Slots may share a row, whose gradient is then summed in their order."""
        _check_matrices(rows, positions, weights)
        if grad_out.shape != (len(positions), rows.shape[1]):
            raise ValueError("grad_out must have the shape of the output")
        tiling, of_grad = (rows_of(x, widest=_WIDEST_FOR_DOTS) for x in (rows, grad_out))
        tiling = tiling._replace(unit=min(tiling.unit, of_grad.unit))
        dots = None if grad_weights is None else grad_weights.view(-1, 1).zero_()
        parts = dots
        if dots is not None and tiling.across > 1:
            parts = dots.new_zeros(len(dots), tiling.across)
        tensors = grad_rows, parts, grad_out, rows, weights.contiguous()
        layout = *_slots_by_row(positions, len(rows)), tiling.sizes, of_grad.strides[0]
        choices = max(positions.shape[1], 1)
        _launch(kernels.row_gradients, tiling, *tensors, *layout, tiling.strides[0], choices)
        if parts is not None and parts is not dots:
            torch.sum(parts, 1, keepdim=True, out=dots)


def _slots_by_row(positions: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """And where those of each row start."""
    keys = positions.reshape(-1).to(torch.int32 if rows < 2**31 - 1 else torch.int64)
    keys, slots = keys.sort(stable=True)
    each_row = torch.arange(rows + 1, dtype=keys.dtype, device=keys.device)
    return slots, torch.searchsorted(keys, each_row)


def _sum_rows(out: Tensor, rows: Tensor, positions: Tensor, weights: Tensor | None) -> None:
    _check_matrices(rows, positions, weights)
    tiling, (tokens, choices) = rows_of(rows, widest=_WIDEST), positions.shape
    tiling = tiling._replace(down=-(-tokens // tiling.tile_height))
    tensors = out, rows, positions.contiguous(), None if weights is None else weights.contiguous()
    layout = tiling.sizes, tiling.strides[0], coded(tokens), choices
    _launch(kernels.sum_of_rows, tiling, *tensors, *layout, **WITH_ASSERTIONS)


def _launch(kernel: Any, tiling: Rows, out: Tensor, /, *arguments: Any, **options: Any) -> None:
    constants = *tiling.constants, tiling.across > 1
    launch(kernel, tiling.grid, out, out, *arguments, *constants, num_warps=tiling.warps, **options)


def _check_matrices(rows: Tensor, indices: Tensor, weights: Tensor | None = None) -> None:
    """What the kernels rely on, since a traced program may be given any tensors."""
    if rows.dim() != 2 or indices.dim() != 2 or indices.is_floating_point():
        raise ValueError("the kernel takes a matrix of rows and a matrix of integers")
    if weights is not None and weights.shape != indices.shape:
        raise ValueError("weights must have the shape of positions")


moe_dispatch, moe_combine = _Dispatch(), _Combine()
