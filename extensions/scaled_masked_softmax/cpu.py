"""`scaled_masked_softmax` through our C++ kernel."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.rowwise.buffers import output_like, rows
from kernel_loader.extensions.torch_op import define_backward_op, define_op

LIBRARY = NativeLibrary()
_softmax = LIBRARY.function("scaled_masked_softmax", tensors=3, scalars="dq")
_softmax_backward = LIBRARY.function("scaled_masked_softmax_backward", tensors=3, scalars="d")


def _run(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    out = output_like(x)
    if mask is not None:
        mask = mask.expand(x.shape)
        if mask.stride(-1) != 1:  # copy each distinct row once
            distinct = tuple(slice(None if stride else 1) for stride in mask.stride()[:-1])
            mask = mask[distinct].contiguous().expand(x.shape)
    _softmax((rows(x), rows(mask), rows(out)), scale, causal)
    return out


def _run_backward(grad: Tensor, out: Tensor, scale: float) -> Tensor:
    grad_x = output_like(grad)
    _softmax_backward((rows(grad), rows(out), rows(grad_x)), scale)
    return grad_x


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, mask, ctx.scale, _ = inputs
    ctx.mask_shape = None if mask is None else mask.shape
    ctx.save_for_backward(output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (out,) = ctx.saved_tensors
    if not ctx.needs_input_grad[1]:
        return _gradient(grad, out, ctx.scale), None, None, None
    grad_scores = _gradient(grad.float(), out.float(), 1.0)  # float32, since the mask's is a sum
    return grad_scores * ctx.scale, grad_scores.sum_to_size(ctx.mask_shape), None, None


_gradient = define_backward_op(
    "scaled_masked_softmax",
    "scaled_masked_softmax_backward(Tensor grad, Tensor out, float scale) -> Tensor",
    _run_backward,
    output_like,
)
_SCHEMA = "scaled_masked_softmax(Tensor x, Tensor? mask, float scale, bool causal) -> Tensor"
_op = define_op(_SCHEMA, _run, output_like, save=_save, backward=_backward)


def scaled_masked_softmax(
    x: Tensor, mask: Tensor | None = None, scale: float = 1.0, causal: bool = False
) -> Any:
    return _op(x, mask, scale, causal)
