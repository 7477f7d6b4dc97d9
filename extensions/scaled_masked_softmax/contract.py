"""The signature and checks of `scaled_masked_softmax`.

A backend gets `(x,)` and, by keyword, the options that are not at their default.
Features: causal, bool_mask, float_mask, mask_grad, and those of `rowwise.checks`.
"""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.arguments import (
    check_broadcast,
    check_dtype,
    check_tensors,
    finite_number,
    flag,
)
from kernel_loader.extensions.autocast import autocast_dtype
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.rowwise.checks import check_input, describe


def bind(
    x: Tensor, mask: Tensor | None = None, scale: float = 1.0, causal: bool | None = False
) -> Bound:
    device, index, features = check_tensors(("x", "mask?"), x, mask)
    shape = check_input("x", x)
    options: dict[str, Any] = {}
    if mask is not None:
        if mask.dtype != x.dtype and mask.is_floating_point() and autocast_dtype(device):
            mask = mask.float()
        check_dtype("mask", mask, (torch.bool, x.dtype, torch.float32))
        check_broadcast("mask", mask, shape, "the shape of x")
        options["mask"] = mask
        features.append("bool_mask" if mask.dtype == torch.bool else "float_mask")
        if mask.requires_grad and "backward" in features:
            features.append("mask_grad")
    scale = finite_number("scale", scale)
    if scale != 1:
        options["scale"] = scale
    if causal is not False and flag("causal", causal):
        if len(shape) < 2:
            raise ValueError(f"x has shape {tuple(shape)}; causal needs (..., Sq, Sk)")
        options["causal"] = True
        features.append("causal")
    return describe(x, device, index, features, options), (x,), options


CONTRACT = Contract("scaled_masked_softmax", bind)
