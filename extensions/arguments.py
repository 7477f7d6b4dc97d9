"""Checks that every op's contract shares. They run on each call, so they are kept cheap."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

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


def check_tensors(names: Sequence[str], *tensors: Any) -> tuple[str, int | None, list[str]]:
    """Check that all are dense tensors on one device; None may stand for a name ending in "?".

    Returns the device's type and index, and the features that the tensors themselves imply.
    """
    first, needs_grad, features = tensors[0], False, []
    on_cpu = True
    for position, tensor in enumerate(tensors):
        if type(tensor) is not Tensor:
            if tensor is None and names[position][-1] == "?":
                continue
            kind = _subclass_feature(names[position].rstrip("?"), tensor)
            if kind and kind not in features:
                features.append(kind)
        if tensor.layout is not _STRIDED or tensor.is_nested:
            kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
            raise TypeError(f"{names[position].rstrip('?')} is a {kind} tensor; it must be dense")
        if not (on_cpu and tensor.is_cpu):
            on_cpu = False
            if tensor.device != first.device:
                name, where = names[position].rstrip("?"), tensor.device
                raise ValueError(f"{name} is on {where}, but {names[0]} is on {first.device}")
        if tensor.requires_grad:
            needs_grad = True
    if needs_grad and torch.is_grad_enabled():
        features.append("backward")
    if forward_ad._current_level >= 0:
        features.append("forward_ad")
    if on_cpu:
        return "cpu", None, features
    return first.device.type, first.device.index, features


def _subclass_feature(name: str, tensor: object) -> str | None:
    """A subclass that intercepts operators may have no memory for a kernel to read."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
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


def finite_number(name: str, value: Any) -> float:
    if type(value) is not float:
        if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat)):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        value = float(value)
    if not -_FLOAT32_MAX <= value <= _FLOAT32_MAX:
        raise ValueError(f"{name} is {value}; it must be finite in float32")
    return value  # type: ignore[no-any-return]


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
