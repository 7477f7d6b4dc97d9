"""The usual rotary embedding: the function that turns q and k, and the layer that makes its tables.

The op takes each angle once, so it serves tables whose two halves are the same. On an accelerator,
comparing them would wait for the device. There, and under a dispatch mode, which may be
recording, we go by which layer made them.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from kernel_loader._dispatch.ops import call_if
from kernel_loader._patching.products import has_own_hooks
from kernel_loader.extensions.core.modes import can_read, is_traced
from kernel_loader.extensions.core.torch_private import (
    dispatch_modes,
    functorch_active,
    has_global_hooks,
)
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain, is_plain_beside, layer_check
from kernel_loader.nn._torch_serves import torch_serves

ROTARY = "apply_rotary_pos_emb"

_repeating: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id
_latest: list[Any] = [lambda: None, lambda: None, None]  # the layers of a model share their tables


def tables_forward(stock: type[Module]) -> Callable[..., Any]:
    """For a layer that `repeats_angles`."""

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        tables = stock.forward(self, *args, **keywords)
        if not (is_compiling() or has_own_hooks(self) or has_global_hooks()):
            plain = (table for table in tables if type(table) is Tensor)
            _repeating.update({id(t): t for t in plain if dispatch_modes() or not t.is_cpu})
        return tables

    return forward


def rotary(module: dict[str, Any], recognised: Any, *args: Any, **keywords: Any) -> Any:
    """q and k are `(B, H, S, D)`, and the tables `(B, S, D)`."""
    stock = module[ROTARY]
    if stock is not recognised or len(args) != 4 or keywords:
        return stock(*args, **keywords)
    q, k, cos, sin = args
    if torch_serves("rotary_embedding", q) or is_traced() or functorch_active():
        return stock(*args)
    if type(q) is type(k) is Tensor and q.dim() == k.dim() == 4 and (halves := _halves(cos, sin)):
        turned_q = call_if("rotary_embedding", _fits, None, q.transpose(1, 2), *halves)
        turned_k = call_if("rotary_embedding", _fits, None, k.transpose(1, 2), *halves)
        if turned_q is not None and turned_k is not None:
            return turned_q.transpose(1, 2), turned_k.transpose(1, 2)
    return stock(*args)


@layer_check
def _fits(_: None, x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (is_plain(x) and is_plain_beside(cos, x) and is_plain_beside(sin, x) and x.numel()):
        return False
    batch, length, _heads, width = x.shape
    shapes = [(size, length, width // 2) for size in (1, batch)]
    alike = x.dtype in NARROW_DTYPES and x.dtype is cos.dtype is sin.dtype
    return alike and width % 2 == 0 and cos.shape in shapes


def _halves(cos: Any, sin: Any) -> tuple[Tensor, Tensor] | None:
    """Under a dispatch mode every layer takes the same steps, which a checkpoint counts on."""
    last_cos, last_sin, found = _latest
    is_watched = dispatch_modes()
    if last_cos() is cos and last_sin() is sin and cos is not None and not is_watched:
        return found  # type: ignore[no-any-return]
    if not all(type(table) is Tensor and not table.requires_grad for table in (cos, sin)):
        return None
    found = None
    is_table = cos.dim() == 3 and cos.shape == sin.shape and cos.shape[2] % 2 == 0 and cos.numel()
    if is_table and _repeats(cos) and _repeats(sin):
        # Detached views do not keep the tables themselves alive.
        found = cos.detach().chunk(2, -1)[0], sin.detach().chunk(2, -1)[0]
    if not is_watched:
        _latest[:] = weakref.ref(cos, _forget), weakref.ref(sin), found
    return found  # type: ignore[no-any-return]


def _repeats(table: Tensor) -> bool:
    if id(table) in _repeating and (dispatch_modes() or not table.is_cpu):
        return True
    return table.is_cpu and can_read(table) and torch.equal(*table.chunk(2, -1))


def _forget(reference: Any) -> None:
    if _latest[0] is reference:
        _latest[:] = reference, reference, None
