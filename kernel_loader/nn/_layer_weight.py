"""What `layer.weight` gives on a quantized layer, where model code expects a float tensor."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.torch_private import make_wrapper_subclass, tree_map_only
from kernel_loader.extensions.shared.blocks.formats import PANEL_ROWS
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.nn._read_only import (
    ReadOnly,
    call_on_values,
    name_of,
    refuse_named_write,
    refuse_write,
)

# Answered without unpacking anything.
_FACTS = {"dim", "ndim", "size", "numel", "nelement", "element_size", "__len__", "layout"}
_FACTS |= {"is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_meta", "is_nested"}
_FACTS |= {"requires_grad", "grad", "grad_fn", "is_sparse", "shape", "dtype", "device"}
_FACTS |= {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_DEVICE_TYPES = (torch.device, str, int)  # torch.compile of 2.6 cannot trace a union
_CASTS = {"type_as", "float", "bfloat16", "half", "contiguous"}
_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow")


class _InLayer(QuantizedWeight):
    """Read as a tensor, it gives its values in the layer's dtype. A write is an error."""

    dtype = torch.float32
    _multiplies = False  # whether products run on the blocks, for a subclass's own `forward`

    @classmethod
    def of(cls, blocks: QuantizedWeight, dtype: torch.dtype, multiplies: bool) -> Any:
        weight: Any = cls._empty(blocks, dtype)
        weight._packed, weight._plan_key = blocks._packed, blocks._plan_key
        weight.dtype, weight._multiplies = dtype, multiplies
        return weight

    @classmethod
    def _empty(cls, blocks: QuantizedWeight, dtype: torch.dtype) -> Any:
        return object.__new__(cls)

    def _bare(self) -> QuantizedWeight:
        return QuantizedWeight._of(self._packed, *self._plan_key[:3])

    def _on(self, blocks: QuantizedWeight) -> Any:
        return self.of(blocks, self.dtype, self._multiplies)

    def _values(self) -> Tensor:
        if not self._packed.is_cuda:
            return self.dequantize().to(self.dtype)
        every = torch.arange(self._plan_key[1], device=self._packed.device)
        values: Tensor = kernel("quantized_embedding")(every, self._bare())  # with no wait
        return values.to(self.dtype)

    def _outline(self) -> Tensor:
        return self._packed.new_empty((), dtype=self.dtype).expand(self.shape)

    def _call(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        return type(self).__torch_function__(function, (), (self, *args), keywords)  # type: ignore[attr-defined]

    def detach(self) -> Any:
        return self._on(self)

    def to(self, *args: Any, **keywords: Any) -> Any:
        given = [*args, *keywords.values()]
        if len(given) == 1 and isinstance(given[0], _DEVICE_TYPES):
            return self._on(self._bare().to(given[0]))
        if self._multiplies and self._is_kept_by(Tensor.to, *args, **keywords):
            return self
        return self._call(Tensor.to, *args, **keywords)

    def _is_kept_by(self, cast: Callable[..., Tensor], *args: Any, **keywords: Any) -> bool:
        made = cast(self._packed.new_empty(0, dtype=self.dtype), *args, **keywords)
        return made.dtype == self.dtype and made.device == self.device

    def __getitem__(self, index: Any) -> Any:
        """A run of whole panels stays in blocks."""
        if isinstance(index, slice):
            format, outputs, inputs, _ = self._plan_key
            start, stop, step = index.indices(outputs)
            is_whole = start % PANEL_ROWS == 0 and (stop % PANEL_ROWS == 0 or stop == outputs)
            if is_whole and step == 1 and start < stop:
                panels = self._packed[start // PANEL_ROWS : -(-stop // PANEL_ROWS)]
                return self._on(QuantizedWeight._of(panels, format, stop - start, inputs))
        return self._call(Tensor.__getitem__, index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._on(copy.deepcopy(self._bare(), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (QuantizedWeight,), self.__getstate__()


class LayerWeight(_InLayer, ReadOnly):  # type: ignore[misc, override]
    """A real tensor, which autograd can save, though it has no memory but the blocks."""

    _frozen: Any = None  # the layer's parameter, if this is its whole weight

    def __init__(self) -> None:
        raise TypeError("use a quantized layer's weight")

    @classmethod
    def _empty(cls, blocks: QuantizedWeight, dtype: torch.dtype) -> Any:
        return make_wrapper_subclass(cls, blocks.shape, dtype=dtype, device=blocks.device)

    def _values(self) -> Tensor:
        return self._frozen if self._is_unfrozen() else super()._values()

    def _is_unfrozen(self) -> bool:
        return type(self._frozen) is Parameter

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if self._frozen is None:
            return super().requires_grad_(requires_grad)
        weight: Tensor = self._frozen.requires_grad_(requires_grad)
        return weight if self._is_unfrozen() else self

    # An optimizer asks both, and must not take a weight that it would never update.
    is_leaf = False
    retains_grad = property(refuse_write)

    def data_ptr(self) -> int:
        """Of unpacked values, which live as long as this object."""
        if "_unpacked" not in vars(self):
            self._unpacked = self._values()
        return self._unpacked.data_ptr()

    def untyped_storage(self) -> Any:
        raise RuntimeError("a quantized weight has no storage of floats; use its clone()")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name, first = keywords or {}, name_of(function), args[0] if args else None
        if isinstance(first, cls):
            if first._is_unfrozen():
                return function(first._frozen, *args[1:], **keywords)
            if name in _FACTS:
                return function(first._outline(), *args[1:], **keywords)
            if first._multiplies and name in _CASTS and first._is_kept_by(function, *args[1:]):
                return first
            if first._multiplies and _transposes(name, args[1:]):
                return _Transposed.of(first)
        if (product := _linear_on_blocks(function, args, keywords)) is not None:
            return product
        return call_on_values(function, args, keywords)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        """Reached only from C++, as by `torch.tensor(weight)`."""
        return call_on_values(function, args, keywords or {})


class _Transposed(ReadOnly):
    """So that `x @ weight.T` runs on the blocks too."""

    _weight: LayerWeight

    @classmethod
    def of(cls, weight: LayerWeight) -> "_Transposed":
        made: _Transposed = make_wrapper_subclass(
            cls, weight.shape[::-1], dtype=weight.dtype, device=weight.device
        )
        made._weight = weight
        return made

    def _values(self) -> Tensor:
        return self._weight._values().t()

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        is_product = name_of(function) in ("matmul", "__matmul__", "mm") and not keywords
        if is_product and not isinstance(args[0], ReadOnly):
            return F.linear(args[0], args[1]._weight)
        return call_on_values(function, args, keywords or {})

    __torch_dispatch__ = LayerWeight.__torch_dispatch__  # type: ignore[assignment]


class TracedWeight(_InLayer):
    """What torch.compile gets, because it cannot trace the making of a tensor subclass."""

    data = property(lambda self: self, refuse_write)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a quantized weight has no attribute {name!r}")
        if name.endswith("_"):
            return refuse_write
        return getattr(self._outline() if name in _FACTS else self._values(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if (product := _linear_on_blocks(function, args, keywords)) is not None:
            return product
        if function is not F.linear:  # the test breaks the graph
            refuse_named_write(cls, function, args, keywords)
        args, keywords = tree_map_only(cls, lambda weight: weight._values(), (args, keywords))
        return function(*args, **keywords)


def _on_values(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self._values(), name)(*others)


for _word in ("iter", "neg", *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
    setattr(TracedWeight, f"__{_word}__", _on_values(f"__{_word}__"))
for _word in ("setitem", *(f"i{name}" for name in _OPERATORS)):
    setattr(TracedWeight, f"__{_word}__", refuse_write)


def _linear_on_blocks(function: Any, args: Any, keywords: Any) -> Tensor | None:
    if function is not F.linear:
        return None
    given = {("input", "weight", "bias")[place]: value for place, value in enumerate(args)}
    given.update(keywords)
    weight = given["weight"]
    if not (isinstance(weight, _InLayer) and weight._multiplies):
        return None
    out: Tensor = kernel("quantized_linear")(given["input"], weight._bare(), given.get("bias"))
    return out


def _transposes(name: str, dims: tuple[Any, ...]) -> bool:
    return name in ("t", "T", "mT") or (name == "transpose" and {d % 2 for d in dims} == {0, 1})
