"""The launches of `moe_dispatch` and `moe_combine`, through our CPU kernels."""

from torch import Tensor

from kernel_loader.extensions.core.indices import OutOfRange, check_range
from kernel_loader.extensions.ops.experts.contract import empty_routing
from kernel_loader.extensions.runtime.native import NativeLibrary


class Dispatch:
    _only_arranges = True

    def __init__(self, library: NativeLibrary) -> None:
        self._route, self._forward, self._backward = (
            library.route,
            library.forward,
            library.backward,
        )

    def forward(
        self, x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        offsets, positions = empty_routing(expert_ids, num_experts)
        slots = expert_ids.numel()
        most = slots if capacity is None else capacity
        try:
            self._route(expert_ids=expert_ids, offsets=offsets, positions=positions, capacity=most)
        except ValueError as error:
            check_range("expert_ids", expert_ids, num_experts, "experts")  # names the value
            raise OutOfRange(error) from None
        rows = x.new_empty((slots if capacity is None else int(offsets[-1]), x.shape[1]))
        self._forward(tokens=x, rows=rows, positions=positions)
        return rows, offsets, positions

    def backward(self, grad_rows: Tensor, positions: Tensor, grad_x: Tensor) -> None:
        self._backward(tokens=grad_x, rows=grad_rows, positions=positions)


class Combine:
    _only_arranges = True

    def __init__(self, library: NativeLibrary) -> None:
        self._forward, self._backward = library.forward, library.backward

    def forward(self, rows: Tensor, positions: Tensor, weights: Tensor, out: Tensor) -> None:
        try:
            self._forward(tokens=out, rows=rows, positions=positions, weights=weights.float())
        except ValueError:
            check_range("positions", positions, len(rows), "rows", skip=-1)  # names the value
            raise

    def backward(
        self,
        grad_out: Tensor,
        rows: Tensor,
        positions: Tensor,
        weights: Tensor,
        grad_rows: Tensor,
        grad_weights: Tensor | None,
    ) -> None:
        self._backward(
            tokens=grad_out,
            rows=grad_rows,
            positions=positions,
            weights=weights.float(),
            values=None if grad_weights is None else rows,
            grad_weights=None if grad_weights is None else grad_weights.zero_(),
        )
