"""Sending every call of torch's scaled_dot_product_attention in a block to a kernel."""

import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._sdpa.function import TORCH_SDPA, attend
from kernel_loader._sdpa.recomputation import (
    Function,
    Setting,
    enclosing_functions,
    repeat_in_checkpoints,
    repeat_in_functions,
)
from kernel_loader.extensions.core.torch_private import function_mode_stack, is_in_autograd_function

# torch suspends a mode for the whole of this call, yet attention runs inside it.
_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward


def override_sdpa(loader: KernelLoader | None = None) -> "SdpaOverride":
    """A context in which this thread's calls of torch's function go to the drop-in.

    `loader` chooses among the backends, as in `KernelLoader(disable=["*_xla"])`.

    A checkpoint that began in the block is recomputed on the same kernels. The block turns off the
    fused inference path of torch's transformer layers, and does not reach TorchScript.
    """
    return SdpaOverride(attention_of(loader))


def attention_of(loader: KernelLoader | None) -> Kernel | None:
    if loader is not None and not isinstance(loader, KernelLoader):
        raise TypeError(f"loader must be a KernelLoader, not {type(loader).__name__}")
    return None if loader is None else loader.load("flash_attention")


class SdpaOverride(TorchFunctionMode):
    def __init__(self, attention: Kernel | None) -> None:
        super().__init__()
        self._attention = attention
        repeat_in_checkpoints(_current_setting)
        # Checkpoints that began before the block enter it again by themselves.
        is_inside = not is_compiling() and is_in_autograd_function()
        self._outside = enclosing_functions() if is_inside else None

    def again(self) -> Setting:
        return functools.partial(SdpaOverride, self._attention)

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is TORCH_SDPA:
            if self._can_be_repeated():
                return attend(self._attention, *args, **(kwargs or {}))
        elif is_compiling():
            if func is Tensor.unflatten:  # its call of super() cannot be traced from here
                func = torch.unflatten
        elif func is _MULTI_HEAD and all(
            kind is Tensor for kind in types
        ):  # else a subclass's turn
            with self:
                return _without_dispatch(func)(*args, **(kwargs or {}))
        return func(*args, **kwargs) if kwargs else func(*args)

    def _can_be_repeated(self) -> bool:
        """If not, torch's function has to serve, as it will in a recomputation."""
        if is_compiling() or not is_in_autograd_function():
            return True
        is_found = repeat_in_functions(SdpaOverride, self.again(), self._outside or [])
        return is_found or self._outside is not None


def _current_setting() -> Setting | None:
    blocks = [mode for mode in function_mode_stack() if isinstance(mode, SdpaOverride)]
    return blocks[-1].again() if blocks else None


@functools.cache
def _without_dispatch(function: Any) -> Function:
    """The same function, blind to the mode, which it would otherwise call again for ever."""
    blind = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    scope = {**function.__globals__, **blind}
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
