"""What the stand-ins for ColossalAI's compiled modules share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.arguments import is_expanded, number, whole_number
from kernel_loader.extensions.core.indices import assert_later, check_values
from kernel_loader.extensions.core.modes import can_read, refuse_host_read


class Adapter:
    """Its methods are the module's functions. As there, they take no keywords and no gradient."""

    def __init__(self, loader: KernelLoader | None = None) -> None:
        """`loader` chooses the ops' backends, in place of the environment."""
        self._loader = loader
        self._kernels: dict[str, Kernel] = {}

    def _kernel(self, op: str) -> Kernel:
        if self._loader is None:
            return kernel(op)
        if op not in self._kernels:
            self._kernels[op] = self._loader.load(op)
        return self._kernels[op]


def as_float(name: str, value: Any) -> float:
    return number(name, _unwrapped(name, value))


def as_size(name: str, value: Any, least: int = 0) -> int:
    size = whole_number(name, _unwrapped(name, value))
    if size < least:
        raise ValueError(f"{name} is {size}; it must be at least {least}")
    return size


def as_switch(name: str, value: Any) -> bool:
    """ColossalAI passes these as ints, as bools, and as None for off."""
    value = _unwrapped(name, value)
    if isinstance(value, Tensor) or value not in (None, 0, 1):
        raise ValueError(f"{name} is {value!r}; it must be 0 or 1")
    return bool(value)


def _unwrapped(name: str, value: Any) -> Any:
    """pybind11 takes a tensor of one element for a number, and callers count on that."""
    if isinstance(value, Tensor) and value.numel() == 1:
        refuse_host_read(name, value)
        return value.item()
    return value


def check_shape(name: str, tensor: Tensor, needed: Sequence[int | str]) -> None:
    """A word in `needed` stands for any size."""
    sizes = zip(tensor.shape, needed, strict=False)
    if tensor.dim() != len(needed) or any(not isinstance(n, str) and n != own for own, n in sizes):
        wanted = ", ".join(map(str, needed))
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, needs ({wanted})")


def check_writable(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous() and is_expanded(tensor):
        raise ValueError(f"{name} is an expanded view, so it cannot be written")


def leading_rows(name: str, tensor: Tensor, count: int) -> Tensor:
    """Callers pass buffers that were made for their largest batch."""
    if tensor.shape[0] < count:
        raise ValueError(f"{name} has {tensor.shape[0]} rows, needs at least {count}")
    return tensor[:count]


def is_on_the_host(tensor: Tensor) -> bool:
    """Whether Python can act on its values, with no wait for a device."""
    return tensor.is_cpu and can_read(tensor)


def require(holds: Tensor, message: str) -> None:
    """A `ValueError`; on a GPU, which must not be waited for, a device-side assertion."""
    if holds.is_cuda or holds.is_xpu:
        assert_later(holds.all(), message)
    else:
        check_values(holds, message)
