"""Checks of single arguments, which all ops share."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader.extensions.core.modes import refuse_host_read
from kernel_loader.extensions.core.torch_private import in_forward_ad

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32)
_FLOAT32_MAX = torch.finfo(torch.float32).max
_STRIDED = torch.strided


def dtype_name(tensor: Tensor) -> str:
    return DTYPE_NAMES[tensor.dtype]


def tensors_in(value: Any) -> list[Tensor]:
    """The value itself, or the tensors at any depth of a list, tuple or dict."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def check_tensors(
    named: Mapping[str, Sequence[Tensor]], differentiable: bool
) -> tuple[str, int | None, list[str]]:
    """Check that all are dense and on one device.

    Returns the device's type and index, and the features that the tensors themselves imply.
    """
    first, first_name, needs_grad, on_cpu = None, "", False, True
    features: list[str] = []
    for name, tensors in named.items():
        for tensor in tensors:
            if first is None:
                first, first_name = tensor, name
            if type(tensor) is not Tensor:
                kind = _subclass_feature(tensor)
                if kind and kind not in features:
                    features.append(kind)
            if tensor.layout is not _STRIDED or tensor.is_nested:
                kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
                raise TypeError(f"{name} is a {kind} tensor; it must be dense")
            if not (on_cpu and tensor.is_cpu):
                on_cpu = False
                if tensor.device != first.device:
                    where = f"{tensor.device}, but {first_name} is on {first.device}"
                    raise ValueError(f"{name} is on {where}")
            if tensor.requires_grad:
                needs_grad = True
    if needs_grad and differentiable and torch.is_grad_enabled():
        features.append("backward")
    if in_forward_ad():
        features.append("forward_ad")
    if on_cpu or first is None:
        return "cpu", None, features
    return first.device.type, first.device.index, features


def _subclass_feature(tensor: Tensor) -> str | None:
    """A subclass that intercepts operators may have no memory for a kernel to read."""
    kind = type(tensor)
    if kind is torch.nn.Parameter or kind.__name__ in ("FakeTensor", "FunctionalTensor"):
        return None
    if kind.__name__ == "DTensor":
        return "dtensor"
    return None if kind.__torch_dispatch__ is Tensor.__torch_dispatch__ else "subclass"


def check_dtype(name: str, tensor: Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        wanted = " or ".join(dict.fromkeys(DTYPE_NAMES[dtype] for dtype in allowed))
        raise TypeError(f"{name} has dtype {dtype_name(tensor)}; it must be {wanted}")


def is_expanded(tensor: Tensor) -> bool:
    """Whether several of its elements lie at one address, so that it cannot be written."""
    return any([step == 0 and n > 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)])


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    fits = len(shape) <= len(target)
    for back in range(-len(shape), 0):
        fits = fits and (shape[back] == 1 or shape[back] == target[back])
    return fits


def check_broadcast(name: str, tensor: Tensor, shape: Sequence[int], meaning: str) -> None:
    sizes = tensor.shape
    if not broadcasts(sizes, shape):
        raise ValueError(
            f"{name} has shape {tuple(sizes)}, which does not broadcast to "
            f"{meaning} = {tuple(shape)}"
        )


def number(name: str, value: Any) -> float:
    if type(value) is not float:
        if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
            refuse_host_read(name, value)
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat)):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        value = float(value)
    return value  # type: ignore[no-any-return]


def finite_number(name: str, value: Any) -> float:
    checked = number(name, value)
    if not -_FLOAT32_MAX <= checked <= _FLOAT32_MAX:
        raise ValueError(f"{name} is {checked}; it must be finite in float32")
    return checked


Finite = Annotated[float, finite_number]


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def flag(name: str, value: Any) -> bool:
    """None is False. Anything else but a truth value is likelier a misplaced argument."""
    if value is None or isinstance(value, (int, torch.SymBool)) or type(value).__name__ == "bool":
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {type(value).__name__}")


def static(size: int) -> int:
    """A size that dispatch depends on: torch.compile must specialise on it."""
    return operator.index(size)


def size_class(elements: int) -> str | None:
    """The `Call.size` of an op whose cost follows its element count."""
    if is_compiling():
        return None
    return "small" if elements < 1 << 14 else "medium" if elements < 1 << 20 else "large"
