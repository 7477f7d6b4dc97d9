"""`grad_norm` through our CPU kernel."""

import torch
from torch import Tensor

from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.optimizer_step.table import in_memory_order, is_flat, table_of
from kernel_loader.extensions.torch_op import define_op

LIBRARY = NativeLibrary()
_NORM = LIBRARY.function("grad_norm", 2)


def grad_norm(grads: list[Tensor]) -> Tensor:
    with torch.no_grad():
        norm: Tensor = _grad_norm(grads)
    return norm


def _empty_norm(grads: list[Tensor]) -> Tensor:
    return grads[0].new_empty((), dtype=torch.float32)


def _run(grads: list[Tensor]) -> Tensor:
    if not is_flat(grads):
        grads = [in_memory_order(grad, grad).contiguous() for grad in grads]
    norm = _empty_norm(grads)
    _NORM((table_of([grads]), norm))
    return norm


_grad_norm = define_op("grad_norm(Tensor[] grads) -> Tensor", _run, _empty_norm)
