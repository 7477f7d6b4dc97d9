"""Changing a tensor in place, also where flash-attn allows that and autograd cannot record it.

That is in a leaf, in a result of `unbind`, `split` or `chunk`, and in their views. Then only the
returned tensor has the change in its history, so a gradient that takes another way is refused.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from kernel_loader.extensions.core.modes import wants_grad
from kernel_loader.extensions.core.torch_private import base_of
from kernel_loader.extensions.core.waiting import check_without_waiting, checks_by_itself

_REFUSAL = (
    "a tensor that was rotated in place is a leaf, or comes from unbind, split or chunk, so "
    "autograd knows of the rotation only in the tensor that was returned; use that one alone, or "
    "rotate a clone, or pass inplace=False"
)
_guards_of_leaves = WeakIdKeyDictionary()


def overwritten(x: Tensor, dim: int, new_values: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, with what the function makes of it at the start of one dimension."""
    if not (wants_grad(x) and x.is_leaf):
        leading = new_values(x)
        try:
            x.narrow(dim, 0, leading.shape[dim]).copy_(leading)
            return x
        except RuntimeError:
            if not wants_grad(x) or base_of(x) is x or base_of(x).dtype != x.dtype:
                raise
    before = x.clone()
    leading = new_values(before)
    count = leading.shape[dim]
    with torch.no_grad():  # past a view's version, or its siblings could no longer be used
        (x if x.is_leaf else x.data).narrow(dim, 0, count).copy_(leading)
    if not is_compiling():
        _Guard(x, before, dim, count)
    return before.slice_scatter(leading, dim, 0, count)


class _Guard:
    """Checks that all the gradient of the changed elements has come through `before`."""

    def __init__(self, x: Tensor, before: Tensor, dim: int, count: int) -> None:
        base, changed = x if x.is_leaf else base_of(x), x.detach().narrow(dim, 0, count)
        self._layout, self._part = (base.shape, base.stride()), (dim, 0, count)
        offset = changed.storage_offset() - base.storage_offset()
        self._place = (changed.shape, changed.stride(), offset)
        self._passed: Tensor | None = None
        self._is_leaf = base.is_leaf
        self._maybe_saved = changed if _may_save_its_result(base.grad_fn) else None
        before.register_hook(self._note)
        self._handle = base.register_hook(self._check)
        if self._is_leaf:  # it outlives the graph, and may be rotated again
            guards = _guards_of_leaves.setdefault(base, {})
            if earlier := guards.get(self._place):
                earlier.remove()
            guards[self._place] = self._handle

    def _note(self, gradient: Tensor | None) -> None:
        self._passed = None if gradient is None else gradient.detach().narrow(*self._part).clone()

    def _check(self, gradient: Tensor | None) -> None:
        passed, self._passed = self._passed, None
        if gradient is None:
            return
        whole = gradient.new_empty_strided(*self._layout).copy_(gradient.detach())
        arrived = whole.as_strided(*self._place)
        agrees = (arrived == (0 if passed is None else passed)) | arrived.isnan()
        if checks_by_itself(agrees.device):
            check_without_waiting(agrees, _REFUSAL)
        elif not agrees.all():
            raise RuntimeError(_REFUSAL)
        if self._is_leaf:
            self._handle.remove()
        elif (
            self._maybe_saved is not None
        ):  # the siblings are done, so torch's own check can see it
            torch.autograd.graph.increment_version(self._maybe_saved)


def _may_save_its_result(node: Any) -> bool:
    names = ("_saved_result", "_saved_result0", "_saved_output")
    return isinstance(node, BackwardCFunction) or any(hasattr(type(node), name) for name in names)
