"""`rotary_embedding` through torch_npu's npu_rotary_mul, whose tables are a whole head wide."""

import torch
import torch_npu
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast

_SHARING_LIMIT = 1000  # the operator lets fewer heads than this share a row of the tables


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    width = 2 * cos.shape[-1]
    if width == 0:
        return x.clone()
    batch, length, heads, dim = x.shape
    dtype = x.dtype if x.dtype == cos.dtype == sin.dtype else torch.float32
    with without_autocast(x.device.type):
        turning = x[..., :width].to(dtype)
        pairs = (torch.stack((t, t), -1 if interleaved else -2).to(dtype) for t in (cos, sin))
        tables = [pair.reshape(-1, length, 1, width) for pair in pairs]
        if tables[0].shape[0] > 1 or batch * heads >= _SHARING_LIMIT:  # as one long sequence
            copies = 1 if heads < _SHARING_LIMIT else heads
            turning = turning.reshape(1, -1, heads // copies, width)
            tables = [t.expand(batch, -1, copies, -1).reshape(1, -1, 1, width) for t in tables]
        mode = "interleave" if interleaved else "half"
        out: Tensor = torch_npu.npu_rotary_mul(turning, *tables, rotary_mode=mode)
        out = out.reshape(batch, length, heads, width).to(x.dtype)
        return out if width == dim else torch.cat([out, x[..., width:]], -1)
