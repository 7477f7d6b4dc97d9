"""Which tensors our ops take. The others are left to torch's own code."""

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES
from kernel_loader.extensions.ops.optimizers.checks import dtypes_of_role

_GRAD_DTYPES = {dtype: dtypes_of_role("grads", dtype) for dtype in FLOAT_DTYPES}


def ops_take(param: Tensor, grad: Tensor) -> bool:
    return grad.dtype in _GRAD_DTYPES.get(param.dtype, ()) and _is_usual(param) and _is_usual(grad)


def _is_usual(tensor: Tensor) -> bool:
    """A subclass that intercepts operators may lack the multi-tensor ones of our references."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    kind = type(tensor)
    if kind is Tensor or kind is torch.nn.Parameter or kind.__name__ == "DTensor":
        return True
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__
