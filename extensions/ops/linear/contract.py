"""The formula, checks, launch and gradient of `linear`."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.ops.linear import LINEAR
from kernel_loader.extensions.shared.products.checks import check_projection, product_facts


@LINEAR.reference
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, where `x` is `(..., inputs)` and `weight` is `(outputs, inputs)`.

    Nothing is kept between calls, so you may change the weight at any time.
    """
    return F.linear(x, weight, bias)


@LINEAR.check
def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> Facts:
    check_projection("x", x, weight, bias)
    return product_facts(x, weight)


@LINEAR.outputs("out")
def _out(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@LINEAR.gradient(saved_only_for={"x": ["weight"], "weight": ["x"]})
def _gradient(
    kernels: Any,
    grad_out: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    wants_bias: bool,
) -> dict[str, Tensor]:
    """Made of the op itself, so that it has derivatives of every order."""
    rows = math.prod(grad_out.shape[:-1])
    flat = grad_out.reshape(rows, grad_out.shape[-1])
    found = {"bias": flat.sum(0)} if wants_bias else {}
    if weight is not None:
        (found["x"],) = kernels.forward(grad_out, weight.t(), None)
    if x is not None:
        columns = x.reshape(rows, x.shape[-1]).t()
        (found["weight"],) = kernels.forward(flat.t(), columns, None)
    return found
