"""A stand-in for the logits, which turns into the real ones at any step that it does not know."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.autocast import autocast_dtype, without_autocast
from kernel_loader.extensions.core.torch_private import (
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
    without_subclass_functions,
)
from kernel_loader.integrations.transformers.loss.steps import STEPS, Logits

_PROPERTIES = ("shape", "ndim", "dtype", "device")
_QUESTIONS = {Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in _PROPERTIES)}


class Deferral:
    """The stand-ins of one call of a model."""

    def __init__(self) -> None:
        self.is_fused = False  # whether a loss was taken without the logits
        self.is_over = False
        self.obstacle: str | None = None
        self._made: list[weakref.ref[LazyLogits]] = []

    def stand_in(self, logits: Logits, compute: Callable[[], Tensor]) -> "LazyLogits":
        device = logits.hidden.device
        lazy: LazyLogits = make_wrapper_subclass(
            LazyLogits, logits.shape, dtype=logits.dtype, device=device
        )
        lazy.deferral, lazy.logits, lazy.computed = self, logits, None
        lazy.compute = functools.partial(_as_then, compute, device, autocast_dtype(device.type))
        self._made.append(weakref.ref(lazy))
        return lazy

    def give_up(self, obstacle: str) -> None:
        """Computes them all now, since the next step may change one in place."""
        if self.is_over:
            return
        self.is_over, self.obstacle = True, obstacle
        for reference in self._made:
            if (lazy := reference()) is not None:
                lazy.computed = lazy.compute()
                del lazy.compute  # which holds the steps before it


class LazyLogits(Tensor):
    """It has no memory. `compute` replays the very steps that the model asked for."""

    deferral: Deferral
    logits: Logits
    compute: Callable[[], Tensor]
    computed: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS and args[0].computed is None:
            with without_subclass_functions():
                return func(*args, **kwargs)
        found = _known_step(func, args, kwargs)
        if isinstance(found, Logits):
            return args[0].deferral.stand_in(found, lambda: _on_real_logits(func, args, kwargs))
        if found is not None:
            args[0].deferral.is_fused = True
            return found
        return _on_real_logits(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Autograd is already behind us here, so computing the logits would lose their gradient.
        raise RuntimeError(f"{func} needs the logits; patch the model without fused_loss")


def _known_step(func: Any, args: Any, kwargs: dict[str, Any]) -> Logits | Tensor | None:
    step = STEPS.get(func)
    if step is None or not (args and isinstance(args[0], LazyLogits) and torch.is_grad_enabled()):
        return None
    if args[0].deferral.is_over:
        return None
    if func is torch.nn.functional.cross_entropy and not args[0].logits.formula.needs_gradient:
        return None
    described = [x.logits if isinstance(x, LazyLogits) else x for x in args]
    try:
        inspect.signature(step).bind(*described, **kwargs)
    except TypeError:  # such as `alpha` or `rounding_mode`
        return None
    return step(*described, **kwargs)


def _on_real_logits(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, LazyLogits):
            named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
            name = getattr(named, "__name__", named)
            leaf.deferral.give_up(f"the model uses `{name}` on its logits")
    args, kwargs = tree_map_only(LazyLogits, lambda lazy: lazy.computed, (args, kwargs))
    return func(*args, **kwargs)


def _as_then(
    compute: Callable[[], Tensor], device: torch.device, lowered_to: torch.dtype | None
) -> Tensor:
    """In the modes under which the step was asked for."""
    kind = device.type
    autocast = torch.autocast(kind, lowered_to) if lowered_to else without_autocast(kind)
    with torch.enable_grad(), autocast:
        return compute()
