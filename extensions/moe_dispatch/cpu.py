"""`moe_dispatch` through our CPU kernel."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.indices import check_range
from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.torch_op import define_backward_op, define_op

LIBRARY = NativeLibrary()
_ROUTE = LIBRARY.function("moe_route", 3, "q")
_FORWARD = LIBRARY.function("moe_dispatch_forward", 4)
_BACKWARD = LIBRARY.function("moe_dispatch_backward", 4)

Dispatched = tuple[Tensor, Tensor, Tensor]


def moe_dispatch(
    x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None = None
) -> Dispatched:
    results: Dispatched = _forward(x, expert_ids, num_experts, capacity)
    return results


def _empty_routing(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    offsets = expert_ids.new_empty(num_experts + 1, dtype=torch.int64)
    return offsets, offsets.new_empty(expert_ids.shape)


def _run_forward(
    x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None
) -> Dispatched:
    offsets, positions = _empty_routing(expert_ids, num_experts)
    slots = expert_ids.numel()
    try:
        _ROUTE((expert_ids, offsets, positions), slots if capacity is None else capacity)
    except ValueError:
        check_range("expert_ids", expert_ids, num_experts, "experts")  # names the value
        raise
    rows = x.new_empty((slots if capacity is None else int(offsets[-1]), x.shape[1]))
    _FORWARD((x, rows, positions, None))
    return rows, offsets, positions


def _fake_forward(
    x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None
) -> Dispatched:
    count = expert_ids.numel() if capacity is None else torch.library.get_ctx().new_dynamic_size()
    return x.new_empty((count, x.shape[1])), *_empty_routing(expert_ids, num_experts)


def _empty_grad(grad_rows: Tensor, positions: Tensor) -> Tensor:
    return grad_rows.new_empty((positions.shape[0], grad_rows.shape[1]))


def _run_backward(grad_rows: Tensor, positions: Tensor) -> Tensor:
    grad = _empty_grad(grad_rows, positions)
    _BACKWARD((grad, grad_rows, positions, None))
    return grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: Dispatched) -> None:
    ctx.save_for_backward(output[2])


def _differentiate(ctx: Any, grad_rows: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return _backward(grad_rows, *ctx.saved_tensors), None, None, None


_forward = define_op(
    "moe_dispatch(Tensor x, Tensor expert_ids, SymInt num_experts, SymInt? capacity) "
    "-> (Tensor, Tensor, Tensor)",
    _run_forward,
    _fake_forward,
    save=_save,
    backward=_differentiate,
)
_backward = define_backward_op(
    "moe_dispatch",
    "moe_dispatch_backward(Tensor grad_rows, Tensor positions) -> Tensor",
    _run_backward,
    _empty_grad,
)
