"""The formula and sample inputs of `add_rms_norm`."""

from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Case
from kernel_loader.extensions.norms.samples import norm_cases, norm_probe, textbook_rms_norm


def textbook(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return textbook_rms_norm(total, weight, eps), total


CASES = norm_cases("x", "residual", "weight")


def probe(call: Call) -> Case:
    return norm_probe(call, "x", "residual")
