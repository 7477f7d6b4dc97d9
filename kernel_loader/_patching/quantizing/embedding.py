"""An embedding that reads its rows from blocks, which a tied head may share."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader._dispatch.ops import kernel
from kernel_loader._stored import stored
from kernel_loader.nn._blocks import BlockLayer
from kernel_loader.nn._subclasses import subclass_on


@stored
class QuantizedEmbedding(BlockLayer, torch.nn.Embedding):  # type: ignore[override]
    _float_class: type = torch.nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        if (substitute := self._substitute()) is not None:
            return torch.nn.functional.embedding(input, substitute, self.padding_idx)
        rows: Tensor = kernel("quantized_embedding")(input, self._blocks())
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
