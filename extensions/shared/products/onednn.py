"""Matrix products through the oneDNN inside torch, outside autograd."""

from collections import defaultdict

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import dtype_name
from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.shared.products import host

# A half weight is widened in blocks of about this many elements, which stay in the cache.
_BLOCK_ELEMENTS = 1 << 20
_LEAST_BLOCK_ROWS = 512
# oneDNN compiles a kernel for each shape and keeps it. None is ever dropped here, so that a shape
# always gets the same product; each size has its own share, so small ones cannot crowd out large.
_MOST_SHAPES = 64
_shapes_by_size: defaultdict[str, set[tuple[object, ...]]] = defaultdict(set)


def onednn_wins(x: Tensor, weight: Tensor) -> bool:
    size = host.product_size(x.numel() // (x.shape[-1] or 1), weight.numel())
    return host.this_host().onednn_wins(dtype_name(x), size)


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, computed in float32 and rounded once to x's dtype."""
    if not x.numel() or not weight.numel():  # oneDNN has no product over nothing
        out = x.new_zeros((*x.shape[:-1], len(weight)))
        return out if bias is None else out.copy_(bias)
    if x.dtype == torch.float32:
        return _float32_product(x, weight, bias)
    outputs, inputs = weight.shape
    step = max(_LEAST_BLOCK_ROWS, _BLOCK_ELEMENTS // inputs)
    wide, out = _row_major(x).float(), x.new_empty((*x.shape[:-1], outputs))
    for start in range(0, outputs, step):
        block = slice(start, start + step)
        part = None if bias is None else bias[block].float()
        out[..., block] = _float32_product(wide, weight[block].float(), part)
    return out


def _float32_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _admit(x, weight, bias):
        with without_autocast("cpu"):
            return torch.nn.functional.linear(x, weight, bias).contiguous()
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.contiguous()  # oneDNN has only a very slow kernel for other layouts
    if bias is not None:
        bias = bias.contiguous()  # the entry point ignores its stride
    entry = torch.ops.mkldnn._linear_pointwise.default
    out: Tensor = entry(_row_major(x), weight, bias, "none", [], "")
    return out


def _admit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether oneDNN has met this shape, or may meet one more."""
    rows = x.numel() // x.shape[-1]
    shape = (rows, weight.shape, weight.is_contiguous(), bias is None)
    known = _shapes_by_size[host.product_size(rows, weight.numel())]
    if len(known) < _MOST_SHAPES:
        known.add(shape)
    return shape in known


def _row_major(x: Tensor) -> Tensor:
    """torch transposes a matrix on one thread, but a batch of one matrix on all of them."""
    return x if x.is_contiguous() else x[None].contiguous()[0]
