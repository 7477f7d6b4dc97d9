"""The two kernels of gated.h, for one op."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.rowwise.buffers import output_like, rows
from kernel_loader.extensions.torch_op import Function, define_backward_op, define_op


def define_gated_op(op: str, library: NativeLibrary) -> Function:
    """Returns `call(gate, up, variant)`; the op's C++ says what the variant means."""
    forward = library.function(op, tensors=3, scalars="q")
    native_backward = library.function(f"{op}_backward", tensors=5, scalars="q")

    def run(gate: Tensor, up: Tensor, variant: int) -> Tensor:
        out = output_like(gate)
        forward((rows(gate), rows(up), rows(out)), variant)
        return out

    def run_backward(grad: Tensor, gate: Tensor, up: Tensor, variant: int) -> tuple[Tensor, Tensor]:
        found = _empty_gradients(grad, gate)
        native_backward(tuple(map(rows, (grad, gate, up, *found))), variant)
        return found

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients(grad, *ctx.saved_tensors, ctx.variant), None

    inputs = "Tensor gate, Tensor up, int variant"
    schema = f"{op}_backward(Tensor grad, {inputs}) -> (Tensor, Tensor)"
    gradients = define_backward_op(op, schema, run_backward, _empty_gradients)
    return define_op(f"{op}({inputs}) -> Tensor", run, output_like, save=_save, backward=backward)


def _empty_gradients(grad: Tensor, gate: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return output_like(gate), output_like(gate)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, up, ctx.variant = inputs
    ctx.save_for_backward(gate, up)
