"""The formula, checks, output and gradient of `rotary_embedding`.

Features: interleaved, partial (R < D), batched_tables (cos is (B, S, R/2) or (1, S, R/2)),
table_grad, and those of `row_features`. D is held to a backend's `head_dims`.
"""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.empty import zeros_from
from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.core.rows import check_rows, output_like, row_features, widened
from kernel_loader.extensions.ops.rotary import ROTARY_EMBEDDING


@ROTARY_EMBEDDING.reference
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair `(a, b)` in the heads of `x` into `(a cos - b sin, a sin + b cos)`.

    `x` is `(B, S, H, D)`. `cos` and `sin` are `(S, R/2)` or `(B, S, R/2)`, and the last `D - R`
    elements pass through. Pair `i` is elements `i` and `i + R/2`, as in Llama. With `interleaved`,
    it is `2i` and `2i + 1`, as in GPT-J. transformers repeats its tables to width `R`, so pass
    their first half.
    """
    if x.numel() == 0:
        return zeros_from(x.shape, x.dtype, x, cos, sin)
    if x.is_cpu:  # where autocast refuses the other half type in a `cat`, even in backward
        return _turned(widened(x), cos, sin, interleaved).to(x.dtype)
    return _turned(x, cos, sin, interleaved)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half, cos, sin = cos.shape[-1], cos.unsqueeze(-2), sin.unsqueeze(-2)
    widths = [2 * half] if interleaved else [half, half]
    sizes = [*widths, x.shape[-1] - 2 * half] if x.shape[-1] > 2 * half else widths
    # One split, since the gradient of each slice would be as large as x.
    parts = list(x.split(sizes, -1)) if len(sizes) > 1 else [x]
    a, b = parts[0].unflatten(-1, (half, 2)).unbind(-1) if interleaved else parts[:2]
    turned = [torch.addcmul(a * cos, b, -sin), torch.addcmul(b * cos, a, sin)]
    turned = [part.to(x.dtype) for part in turned]
    parts[: len(widths)] = [torch.stack(turned, -1).flatten(-2)] if interleaved else turned
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def _partners(x: Tensor, half: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second element of each pair that turns, widened."""
    x = widened(x.narrow(-1, 0, 2 * half))  # batched gradients cannot take a whole slice
    return (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


@ROTARY_EMBEDDING.check
def _check(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Facts:
    shape, table = check_rows("x", x), cos.shape
    if len(shape) != 4:
        raise ValueError(f"x has shape {tuple(shape)}; it must be (B, S, H, D)")
    batch, length, _, dim = shape
    if sin.shape != table:
        raise ValueError(f"sin has shape {tuple(sin.shape)}, but cos has {tuple(table)}")
    batched = len(table) == 3 and (table[0] == batch or table[0] == 1)
    if not (batched or len(table) == 2) or table[-2] != length or 2 * table[-1] > dim:
        raise ValueError(
            f"cos has shape {tuple(table)}; it must be (S, R/2) or (B, S, R/2), "
            f"with B = {batch}, S = {length} and R at most D = {dim}"
        )
    of_rows = row_features(x, cos=cos, sin=sin)
    found = {
        "mixed_dtypes": "mixed_dtypes" in of_rows,
        "table_grad": wants_grad(cos) or wants_grad(sin),
        "batched_tables": batched,
        "partial": 2 * table[-1] < dim,
        "interleaved": interleaved,
        "empty": "empty" in of_rows,
    }
    return Facts([name for name, has in found.items() if has], limits={"head_dims": dim})


ROTARY_EMBEDDING.outputs("out")(output_like)


@ROTARY_EMBEDDING.outputs("grad_x", of="backward")
def _grad_x(grad_out: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return output_like(grad_out)


@ROTARY_EMBEDDING.gradient(saved_only_for={"x": ("cos", "sin")})
def _gradients(
    kernels: Any, grad_out: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool
) -> dict[str, Tensor]:
    if torch.is_grad_enabled():  # the same turn, by the launch that can be differentiated again
        (grad_x,) = kernels.forward(grad_out, cos, -sin, interleaved)
    else:
        (grad_x,) = kernels.backward(grad_out, cos, sin, interleaved)
    if x is None:
        return {"x": grad_x}
    if x.numel() == 0:
        return {"x": grad_x, "cos": torch.zeros_like(cos), "sin": torch.zeros_like(sin)}
    a, b = _partners(x, cos.shape[-1], interleaved)
    grad_a, grad_b = _partners(grad_out, cos.shape[-1], interleaved)
    grad_cos = (grad_a * a + grad_b * b).sum(2).sum_to_size(cos.shape)
    grad_sin = (grad_b * a - grad_a * b).sum(2).sum_to_size(sin.shape)
    return {"x": grad_x, "cos": grad_cos, "sin": grad_sin}
