"""`rms_norm` through torch_npu's npu_rms_norm."""

import torch_npu
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    if weight is None:
        weight = x.new_ones(x.shape[-1])
    elif weight.dtype != x.dtype:
        weight = weight.float()  # the one other dtype that the operator takes
    out: Tensor = torch_npu.npu_rms_norm(x.reshape(-1, x.shape[-1]), weight, epsilon=eps)[0]
    return out.reshape(x.shape)
