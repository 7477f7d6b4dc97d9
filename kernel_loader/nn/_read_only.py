"""Tensors that stand for a quantized weight, or for a view of one. A write to them is an error."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from kernel_loader.extensions.core.torch_private import (
    is_alias_of,
    tree_map_only,
    version_of,
    without_subclass_functions,
)

_QUESTIONS = {"__get__", "_is_view", "is_floating_point", "numel", "dim"}  # answered as they are
_VIEWS = {"T", "mT", "H", "mH", "real", "data"}  # among a tensor's attributes


def refuse_write(*_: object) -> NoReturn:
    raise RuntimeError(
        "the weight of a quantized layer cannot be changed; call dequantize() on the model or "
        "requires_grad_(True) on the layer, which bring the floats back, or quantize with that "
        "layer in skip. The weight's clone() is a copy that you may change"
    )


def refuse_named_write(kind: type, function: Any, args: Any, keywords: Any) -> None:
    """Before the call, so that its other tensors stay as they were."""
    name, written = getattr(function, "__name__", ""), [keywords.get("out")]
    if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
        written.append(args[0] if args else keywords.get("tensor"))
    tree_map_only(kind, refuse_write, written)


class ReadOnly(Tensor):
    """Torch's functions see plain values, and any view that they make of those is read-only too."""

    def _values(self) -> Tensor:
        return self.as_subclass(Tensor)

    def _set_data(self, value: Any) -> None:
        refuse_write()

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        return refuse_write() if requires_grad else self

    requires_grad = property(
        Tensor.requires_grad.__get__,  # type: ignore[attr-defined]
        lambda self, value: self.requires_grad_(value),
    )
    data = property(lambda self: self.detach(), lambda self, value: self._set_data(value))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        if (
            getattr(function, "__name__", "") in _QUESTIONS
            and not keywords
            and name_of(function) not in _VIEWS
        ):
            with without_subclass_functions():
                return function(*args)
        return call_on_values(function, args, keywords or {})


def call_on_values(function: Callable[..., Any], args: Any, keywords: Any) -> Any:
    refuse_named_write(ReadOnly, function, args, keywords)
    copies: list[tuple[Tensor, int]] = []

    def plain(tensor: ReadOnly) -> Tensor:
        with torch.inference_mode(False):  # or it would not count its writes
            values = tensor._values()
        copies.append((values, version_of(values)))
        return values

    def protected(tensor: Tensor) -> Tensor:
        is_view = type(tensor) is Tensor and any(is_alias_of(tensor, v) for v, _ in copies)
        return tensor.as_subclass(ReadOnly) if is_view else tensor

    args, keywords = tree_map_only(ReadOnly, plain, (args, keywords))
    result = function(*args, **keywords)
    if any(version_of(values) != count for values, count in copies):  # as `inplace=True` does
        refuse_write()
    if isinstance(result, Tensor | tuple):
        return tree_map_only(Tensor, protected, result)
    if hasattr(result, "setflags") and result.base is not None:  # NumPy's view
        result.setflags(write=False)
    return result


def name_of(function: Any) -> str:
    """That of the attribute, if the function reads one."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name
