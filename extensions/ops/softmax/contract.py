"""The formula, checks, output and gradient of `scaled_masked_softmax`.

Features: causal, bool_mask, float_mask, mask_grad and empty.
"""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import Finite, check_broadcast, check_dtype
from kernel_loader.extensions.core.autocast import Casts
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.empty import zeros_from
from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.core.rows import check_rows, output_like, row_features, widened
from kernel_loader.extensions.ops.softmax import SOFTMAX
from kernel_loader.extensions.ops.softmax.in_torch import masked_softmax


@SOFTMAX.reference
def scaled_masked_softmax(
    x: Tensor, mask: Tensor | None = None, scale: Finite = 1.0, causal: bool = False
) -> Tensor:
    """`softmax(scale * x + mask)`, over the last dimension.

    `mask` and `causal` mean what they do in `flash_attention`. A row with nothing left gives zeros.
    """
    if x.numel() == 0:
        return zeros_from(x.shape, x.dtype, x, mask)
    return masked_softmax(x, mask, scale, causal).to(x.dtype)


@SOFTMAX.autocast
def _casts(x: Tensor, mask: Tensor | None) -> Casts:
    return {"mask": torch.float32} if mask is not None and mask.dtype != x.dtype else {}


@SOFTMAX.check
def _check(x: Tensor, mask: Tensor | None, causal: bool) -> Facts:
    shape, features = check_rows("x", x), []
    if mask is not None:
        check_dtype("mask", mask, (torch.bool, x.dtype, torch.float32))
        check_broadcast("mask", mask, shape, "the shape of x")
        features.append("bool_mask" if mask.dtype == torch.bool else "float_mask")
        if wants_grad(mask):
            features.append("mask_grad")
    if causal:
        if len(shape) < 2:
            raise ValueError(f"x has shape {tuple(shape)}; causal needs (..., Sq, Sk)")
        features.append("causal")
    return Facts([*features, *row_features(x)])


SOFTMAX.outputs("out")(output_like)


@SOFTMAX.outputs("grad_x", of="backward")
def _grad_x(grad_out: Tensor, out: Tensor, scale: float) -> Tensor:
    return output_like(grad_out)


@SOFTMAX.gradient
def _from_the_output_alone(
    kernels: Any, grad_out: Tensor, out: Tensor, scale: float, wants_mask: bool
) -> dict[str, Tensor]:
    """The mask's gradient is that of the scores, which autograd sums to its shape."""
    if torch.is_grad_enabled():  # in plain torch, to be differentiated again
        shares = widened(out)
        weighted = grad_out.where(shares.any(-1, keepdim=True), 0) * shares
        grad_scores = weighted - shares * weighted.sum(-1, keepdim=True)
    elif wants_mask:
        if out.dtype == torch.float16:  # that sum could overflow
            grad_out, out = grad_out.float(), out.float()
        (grad_scores,) = kernels.backward(grad_out, out, 1.0)
    else:
        return {"x": kernels.backward(grad_out, out, scale)[0]}
    return {"x": grad_scores * scale, "mask": grad_scores}
