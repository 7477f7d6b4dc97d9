"""`add_rms_norm` through our C++ kernel."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.norms.kernels import NormKernels
from kernel_loader.extensions.rowwise.buffers import output_like
from kernel_loader.extensions.torch_op import define_op

_KERNELS = NormKernels("add_rms_norm")
LIBRARY = _KERNELS.library


def _run(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    total = output_like(x)
    return _KERNELS.normalize(x, weight, eps, None, residual, total), total


def _fake(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return output_like(x), output_like(x)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, ctx.eps = inputs
    ctx.save_for_backward(output[1], weight)


def _backward(ctx: Any, grad: Tensor, grad_sum: Tensor) -> tuple[Tensor | None, ...]:
    total, weight = ctx.saved_tensors
    grad_x, grad_weight, _ = _KERNELS.gradients(
        grad, total, weight, ctx.eps, ctx.needs_input_grad[2], grad_sum=grad_sum
    )
    return grad_x, grad_x, grad_weight, None


_SCHEMA = "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor)"
_op = define_op(_SCHEMA, _run, _fake, save=_save, backward=_backward)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> Any:
    return _op(x, residual, weight, eps)
