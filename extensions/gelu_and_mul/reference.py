"""`gelu_and_mul` in plain torch."""

import torch.nn.functional as F
from torch import Tensor


def gelu_and_mul(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(gate, approximate=approximate) * up
