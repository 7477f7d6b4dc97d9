"""`rms_norm` through our C++ kernel."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.norms.kernels import NormKernels
from kernel_loader.extensions.rowwise.buffers import output_like
from kernel_loader.extensions.torch_op import define_op

_KERNELS = NormKernels("rms_norm")
LIBRARY = _KERNELS.library


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    grad_x, grad_weight, _ = _KERNELS.gradients(grad, x, weight, ctx.eps, ctx.needs_input_grad[1])
    return grad_x, grad_weight, None


_SCHEMA = "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor"
_op = define_op(_SCHEMA, _KERNELS.normalize, output_like, save=_save, backward=_backward)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Any:
    return _op(x, weight, eps)
