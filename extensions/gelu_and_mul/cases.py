"""The formula and sample inputs of `gelu_and_mul`."""

import math

import torch
from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Case
from kernel_loader.extensions.gated.samples import gated_cases, gated_probe


def textbook(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        odd = torch.tanh(math.sqrt(2 / math.pi) * gate * (1 + 0.044715 * gate * gate))
    else:
        odd = torch.erf(gate / math.sqrt(2))
    return 0.5 * gate * (1 + odd) * up


CASES = (*gated_cases(), *gated_cases("tanh_", layouts=False, approximate="tanh"))


def probe(call: Call) -> Case:
    return gated_probe(approximate="tanh") if "tanh" in call.features else gated_probe()
