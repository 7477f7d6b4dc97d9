"""The formula and sample inputs of `layer_norm`."""

from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Case
from kernel_loader.extensions.norms.samples import (
    norm_case,
    norm_cases,
    norm_probe,
    textbook_rms_norm,
)
from kernel_loader.extensions.rowwise.samples import LAYOUTS


def textbook(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    normed = textbook_rms_norm(x - x.mean(-1, keepdim=True), weight, eps)
    return normed if bias is None else (normed + bias).to(x.dtype)


CASES = (
    *norm_cases("x", "weight", "bias"),
    norm_case("bias_only", ("x", "bias"), LAYOUTS["batch"]),
)


def probe(call: Call) -> Case:
    return norm_probe(call, "x")
