"""What `parameters()` lists for a quantized weight, so that unfreezing it is noticed.

peft and training scripts unfreeze a layer by setting `requires_grad` on each of its parameters.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from kernel_loader.nn._read_only import ReadOnly, refuse_write


class FrozenWeight(ReadOnly, Parameter):
    """It is empty. Asked for a gradient, it becomes the float weight, and its layers float ones."""

    _layer: Any  # a weak reference, so that a dropped model is freed at once

    @classmethod
    def of(cls, layer: Any) -> "FrozenWeight":
        with torch.inference_mode(False):
            frozen = cls(torch.empty(0, dtype=layer._dtype, device=layer._packed.device), False)
        frozen._layer = weakref.ref(layer)
        return frozen

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if not requires_grad:
            return self
        layer = self._layer()
        if layer is None or layer._parameters.get("weight") is not self:
            refuse_write()
        weight: Tensor = layer._to_floats(requires_grad=True)
        return weight

    @property
    def ds_shape(self) -> tuple[int, int]:
        """peft finds the embedding by its shape, or by this name of DeepSpeed's if it is empty."""
        if not isinstance(layer := self._layer(), torch.nn.Embedding):
            raise AttributeError("ds_shape")
        return layer.num_embeddings, layer.embedding_dim

    def become(self, values: Tensor, requires_grad: bool) -> Parameter:
        """In place, because an optimizer may hold it already."""
        del self._layer
        self.__class__ = Parameter  # type: ignore[assignment]
        self.data, self.requires_grad = values, requires_grad
        return self

    def _set_data(self, value: Any) -> None:
        """`p.data = p.data.to(dtype)` is how many libraries cast a model."""
        if not isinstance(value, Tensor) or value.shape != (0,) or self._layer() is None:
            refuse_write()
        self._layer()._apply_to_weight(lambda tensor: _like(tensor, value))

    def follow(self, dtype: torch.dtype) -> None:
        self.__class__ = Parameter  # type: ignore[assignment]
        with torch.inference_mode(False):
            self.data = self.new_empty(0, dtype=dtype)
        self.__class__ = FrozenWeight


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.to(other.device, other.dtype if tensor.is_floating_point() else None)
