"""`layer_norm` through our C++ kernel."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.norms.kernels import NormKernels
from kernel_loader.extensions.rowwise.buffers import output_like
from kernel_loader.extensions.torch_op import define_op

_KERNELS = NormKernels("layer_norm")
LIBRARY = _KERNELS.library


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps, _ = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    _, for_weight, _, for_bias = ctx.needs_input_grad
    found = _KERNELS.gradients(grad, x, weight, ctx.eps, for_weight, for_bias)
    return found[0], found[1], None, found[2]


_SCHEMA = "layer_norm(Tensor x, Tensor? weight, float eps, Tensor? bias) -> Tensor"
_op = define_op(_SCHEMA, _KERNELS.normalize, output_like, save=_save, backward=_backward)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    return _op(x, weight, eps, bias)
