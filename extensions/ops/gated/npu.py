"""`silu_and_mul` through torch_npu's npu_swiglu, which takes both halves as one tensor."""

import torch
import torch_npu
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast


def silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    with without_autocast(gate.device.type):
        halves = torch.cat([x.reshape(-1, gate.shape[-1]) for x in (gate, up)], -1)
        out: Tensor = torch_npu.npu_swiglu(halves.contiguous(), dim=-1)
    return out.reshape(gate.shape)
