"""What `layer.weight` gives on a quantized layer, where model code expects a float tensor."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from kernel_loader.extensions.core.torch_private import tree_map_only
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight

# Answered without unpacking anything.
_FACTS = {"dim", "ndim", "size", "numel", "is_floating_point", "is_cpu", "is_cuda", "is_meta"}
_FACTS |= {"requires_grad", "grad", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow")


def refuse_write(*_: object) -> NoReturn:
    raise RuntimeError(
        "the weight of a quantized layer cannot be changed; "
        "call the model's dequantize() first, or quantize with that layer in skip"
    )


class LayerWeight(QuantizedWeight):
    """Read as a tensor, it gives its values in the layer's dtype. A write is an error."""

    dtype = torch.float32

    @property
    def data(self) -> "LayerWeight":
        return self

    @data.setter
    def data(self, value: object) -> None:
        refuse_write()

    def detach(self) -> "LayerWeight":
        return self

    def to(self, *args: Any, **keywords: Any) -> Any:
        given = [*args, *keywords.values()]
        if len(given) != 1 or not isinstance(given[0], torch.device | str | int):
            return self._values().to(*args, **keywords)
        moved: Any = super().to(given[0])
        moved.dtype = self.dtype
        return moved

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a quantized weight has no attribute {name!r}")
        if name.endswith("_"):
            return refuse_write
        if name in _FACTS:
            return getattr(self._packed.new_empty((), dtype=self.dtype).expand(self.shape), name)
        return getattr(self._values(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (QuantizedWeight,), self.__getstate__()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        written = [keywords.get("out")]
        if name.endswith("_") and not name.endswith("__"):
            written.append(args[0] if args else keywords.get("tensor"))
        if any(isinstance(target, cls) for target in written):
            refuse_write()
        args, keywords = tree_map_only(cls, cls._values, (args, keywords))
        return function(*args, **keywords)

    def _values(self) -> Tensor:
        return self.dequantize().to(self.dtype)


def _on_values(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self._values(), name)(*others)


for _name in ("getitem", "iter", "neg", *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
    setattr(LayerWeight, f"__{_name}__", _on_values(f"__{_name}__"))
for _name in ("setitem", *(f"i{name}" for name in _OPERATORS)):
    setattr(LayerWeight, f"__{_name}__", refuse_write)
