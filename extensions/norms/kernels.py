"""The two kernels of norm.h, for one op."""

import torch
from torch import Tensor

from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.rowwise.buffers import output_like, rows
from kernel_loader.extensions.torch_op import define_backward_op

_BACKWARD = (
    "(Tensor grad, Tensor? grad_sum, Tensor x, Tensor? weight, float eps, bool for_weight, "
    "bool for_bias) -> (Tensor, Tensor, Tensor)"
)


class NormKernels:
    def __init__(self, op: str) -> None:
        self.library = NativeLibrary()
        self._forward = self.library.function(op, tensors=6, scalars="d")
        self._backward = self.library.function(f"{op}_backward", tensors=7, scalars="d")
        schema = f"{op}_backward{_BACKWARD}"
        self._backward_op = define_backward_op(op, schema, self._run_backward, _empty_gradients)

    def normalize(
        self,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        """With a residual, normalizes its sum with x, and leaves that sum in `total`."""
        out = output_like(x)
        tensors: tuple[Tensor | None, ...] = (rows(x), rows(out), rows(weight))
        if bias is not None or residual is not None:
            tensors += (rows(bias), rows(residual), rows(total))
        self._forward(tensors, eps)
        return out

    def gradients(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        for_weight: bool,
        for_bias: bool = False,
        grad_sum: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Those of x, weight and bias. The last two are float32, which autograd casts."""
        found = self._backward_op(grad, grad_sum, x, weight, eps, for_weight, for_bias)
        return found[0], found[1] if for_weight else None, found[2] if for_bias else None

    def _run_backward(
        self,
        grad: Tensor,
        grad_sum: Tensor | None,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        *wanted: bool,
    ) -> tuple[Tensor, ...]:
        grad_x, *others = _empty_gradients(grad, grad_sum, x, weight, eps, *wanted)
        parameters = [to if want else None for to, want in zip(others, wanted, strict=True)]
        self._backward((*map(rows, (grad, grad_sum, x, weight, grad_x)), *parameters), eps)
        return grad_x, *others


def _empty_gradients(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *wanted: bool,
) -> tuple[Tensor, ...]:
    lengths = (x.shape[-1] if want else 0 for want in wanted)
    return output_like(x), *(x.new_empty(length, dtype=torch.float32) for length in lengths)
