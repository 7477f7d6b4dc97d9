"""The formula and sample inputs of `silu_and_mul`."""

import torch
from torch import Tensor

from kernel_loader.extensions.call import Call
from kernel_loader.extensions.case import Case
from kernel_loader.extensions.gated.samples import gated_cases, gated_probe


def textbook(gate: Tensor, up: Tensor) -> Tensor:
    return gate * torch.sigmoid(gate) * up


CASES = gated_cases()


def probe(call: Call) -> Case:
    return gated_probe()
