"""The formula, checks and launch of `quantized_embedding`."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.arguments import INDEX_DTYPES, check_dtype
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.ops.quantized import QUANTIZED_EMBEDDING
from kernel_loader.extensions.ops.quantized.contract import quantized
from kernel_loader.extensions.shared.blocks.formats import FORMATS, PANEL_ROWS, Name
from kernel_loader.extensions.shared.blocks.planes import from_planes, is_planes
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight


@QUANTIZED_EMBEDDING.reference
def quantized_embedding(ids: Tensor, weight: Annotated[QuantizedWeight, quantized]) -> Tensor:
    """The rows of a `QuantizedWeight` that `ids` name, in float32."""
    packed, format, (count, width) = weight._packed, FORMATS[weight.format], weight.shape
    # torch's own check of the ids: indexing would take negative ones, and the rows that fill.
    checked = F.embedding(ids, torch.arange(count, device=packed.device)[:, None]).flatten()
    panels, lanes = checked // PANEL_ROWS, checked % PANEL_ROWS
    if is_planes(packed):
        blocks = from_planes(packed[panels, lanes], weight.format, width)
        return format.decode(blocks).reshape(*ids.shape, width)
    parts = [
        packed[..., PANEL_ROWS * start : PANEL_ROWS * end]
        .unflatten(2, (-1, PANEL_ROWS, unit))[panels, :, :, lanes]
        .flatten(2)
        for start, end, unit in format.spans()
    ]
    return format.decode(torch.cat(parts, 2)).reshape(*ids.shape, width)


@QUANTIZED_EMBEDDING.check
def _check(ids: Tensor, weight: QuantizedWeight) -> Facts:
    check_dtype("ids", ids, INDEX_DTYPES)
    if weight.device != ids.device:
        raise ValueError(f"weight is on {weight.device}, but ids is on {ids.device}")
    width = {} if is_traced() else {"inputs": weight.shape[1]}  # which Triton compiles for
    return Facts(limits={"formats": weight.format, **width})


@QUANTIZED_EMBEDDING.steps
def _look_up(kernels: Any, ids: Tensor, weight: QuantizedWeight) -> Any:
    return kernels.forward(ids, weight._packed, *weight._plan_key[:3])[0]


@QUANTIZED_EMBEDDING.outputs("out")
def _out(ids: Tensor, packed: Tensor, format: Name, count: int, width: int) -> Tensor:
    return ids.new_empty((*ids.shape, width), dtype=torch.float32)
