"""An embedding that reads its rows from blocks, which a tied head may share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader._stored import stored
from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.core.torch_private import functorch_active
from kernel_loader.extensions.shared.blocks.formats import FORMATS, PANEL_ROWS
from kernel_loader.nn._blocks import BlockLayer
from kernel_loader.nn._subclasses import subclass_on

_FEW_IDS = 32  # more are faster on torch's threads
_ID_DTYPES = (torch.int64, torch.int32)


@stored
class QuantizedEmbedding(BlockLayer, torch.nn.Embedding):  # type: ignore[override]
    _float_class: type = torch.nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        if (substitute := self._substitute()) is not None:
            return torch.nn.functional.embedding(input, substitute, self.padding_idx)
        packed, format = self._buffers["_packed"], self.format
        assert packed is not None
        if format in ("q8_0", "q4_0") and _are_few_on_host(input, packed):
            rows = _few_rows(packed, format, self.num_embeddings, input)
        else:
            rows = _rows(packed, format, self.num_embeddings, input)
        return rows if self._dtype is torch.float32 else rows.to(self._dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"

    def _sizes(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim


def embedding_class(stock: type) -> Any:
    """A family's own `forward` stays, such as one that scales."""
    is_torchs = stock is torch.nn.Embedding
    return QuantizedEmbedding if is_torchs else subclass_on(QuantizedEmbedding, stock)


@stored
def new_embedding(stock: type) -> Any:
    return object.__new__(embedding_class(stock))


def _rows(packed: Tensor, format: str, count: int, ids: Tensor) -> Tensor:
    # torch's own check of the ids: indexing would take negative ones, and the rows that fill.
    every = torch.arange(count, device=packed.device)[:, None]
    checked = torch.nn.functional.embedding(ids, every).flatten()
    panels, lanes = checked // PANEL_ROWS, checked % PANEL_ROWS
    parts = [
        packed[..., PANEL_ROWS * start : PANEL_ROWS * end]
        .unflatten(2, (-1, PANEL_ROWS, unit))[panels, :, :, lanes]
        .flatten(2)
        for start, end, unit in FORMATS[format].spans()
    ]
    values = FORMATS[format].decode(torch.cat(parts, 2))
    return values.reshape(*ids.shape, packed.shape[1] * FORMATS[format].values)


def _are_few_on_host(ids: Tensor, packed: Tensor) -> bool:
    if is_compiling() or type(ids) is not Tensor or functorch_active():
        return False
    on_host = ids.is_cpu and packed.is_cpu and can_read(ids)
    return on_host and ids.dtype in _ID_DTYPES and 0 < ids.numel() <= _FEW_IDS


def _few_rows(packed: Tensor, format: str, count: int, ids: Tensor) -> Tensor:
    """For decoding, where NumPy's calls cost a fraction of torch's."""
    blocks, wanted = packed.numpy(), ids.numpy().ravel().tolist()
    rows = np.empty((len(wanted), blocks.shape[1], 32), np.float32)
    for row, index in zip(rows, wanted, strict=True):
        if not 0 <= index < count:
            raise IndexError(f"index {index} is out of range for an embedding of {count} rows")
        panel, lane = blocks[index // PANEL_ROWS], index % PANEL_ROWS
        scales = panel.view(np.float16)[:, lane, None].astype(np.float32)
        words = panel.view(np.int32)[:, PANEL_ROWS // 2 + lane :: PANEL_ROWS]  # past the scales
        codes = words.copy().view(np.int8)
        if format == "q4_0":
            codes = (np.concatenate((codes, codes >> 4), 1) & 15) - 8
        np.multiply(codes, scales, out=row)
    return torch.from_numpy(rows.reshape(*ids.shape, -1))
