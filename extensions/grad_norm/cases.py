"""Sample calls of `grad_norm`."""

import torch
from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Case


def textbook(grads: Tensor, norm_type: float = 2.0) -> Tensor:
    wide = grads.to(torch.promote_types(grads.dtype, torch.float32))
    return (wide.abs() ** norm_type).sum() ** (1 / norm_type)


CASES = (
    Case("plain", lambda draw: dict(grads=draw(67))),
    Case("two_pieces", lambda draw: dict(grads=draw(66001))),
    Case("gaps", lambda draw: dict(grads=draw(5, 8).t()[::2])),
    Case("empty", lambda draw: dict(grads=draw(0, 3))),
    Case("past_float16", lambda draw: dict(grads=draw(300, std=1e4)), extreme=True),
)


def probe(call: Call) -> Case:
    options = {"norm_type": 3.0} if "norm_type" in call.options else {}
    return Case("probe", lambda draw: dict(grads=draw(4, 5), **options))
