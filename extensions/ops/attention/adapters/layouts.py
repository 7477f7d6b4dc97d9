"""Layouts in memory that the backward passes of torch's CUDA kernels count on, and do not check."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.core.torch_private import functorch_active, saved_tensors_may_move
from kernel_loader.extensions.ops.attention.adapters.vendor_inputs import aligned


def in_order(x: Tensor, strides: Sequence[int]) -> Tensor:
    """`x`, dense and aligned, with its dimensions in memory in the order of these strides."""
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    dense = aligned(x).permute(order).contiguous()
    return dense.permute([order.index(dim) for dim in range(len(order))])


def with_saved_layouts(attend: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """Call `attend` so that its backward gets what it saved with the strides that it had.

    Hooks such as `save_on_cpu` keep only values and shapes. They still get each tensor.
    """
    if not torch.is_grad_enabled() or is_traced() or functorch_active():
        return attend(*args, **options)
    if not saved_tensors_may_move():
        return attend(*args, **options)
    saved: list[_Saved] = []

    def pack(x: Tensor) -> _Saved:
        saved.append(_Saved(x))
        return saved[-1]

    with saved_tensors_hooks(pack, _Saved.restored):
        out = attend(*args, **options)
    while saved:  # the graph keeps `pack`, and must free each tensor after its backward
        saved.pop().hand_over()
    return out


class _Saved:
    def __init__(self, x: Tensor) -> None:
        self._shape, self._strides = x.shape, x.stride()
        distinct = tuple(slice(None) if stride else slice(1) for stride in self._strides)
        self._held = x.detach()[distinct]

    def hand_over(self) -> None:
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._held = _Hold.apply(anchor, self._held)  # type: ignore[no-untyped-call]

    def restored(self) -> Tensor:
        node: Any = self._held.grad_fn
        x: Tensor = node.saved_tensors[0]
        if x.expand(self._shape).stride() != self._strides:
            x = x.new_empty_strided(x.shape, self._strides).copy_(x)
        return x.expand(self._shape)


class _Hold(torch.autograd.Function):
    """Saves a tensor through the caller's hooks, in a node that no backward pass runs."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.empty_like(anchor)
