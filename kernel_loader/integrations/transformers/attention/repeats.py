"""On a GPU, the layers of a pass make the same call, and finding its kernel takes longer than it.

So the first layer notes which of torch's kernels that is, and the others call it themselves.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernel_loader._dispatch import recording
from kernel_loader._dispatch.guard import Guard
from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.mask_notes import layer_id
from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.core.torch_private import dispatch_modes, jit_tracing, version_of
from kernel_loader.integrations.transformers.attention.keywords import (
    OF_PACKED_CALLS,
    is_collecting,
)

_MOST_KINDS, _MOST_LAYOUTS = 8, 1024

_layouts: dict[tuple[Any, ...], tuple[Any, Any]] = {}


@dataclass
class Repeat:
    """A kind of call within one pass, which ends when a layer comes round again."""

    layers: set[int]
    mask: Any  # a weak reference, which drops this when the mask goes
    check: Callable[..., bool] | None = None
    attend: Callable[..., Tensor | None] | None = None

    def __call__(self, query: Tensor, key: Any, value: Tensor) -> Tensor | None:
        """None unless the call is known, and can be made."""
        if self.attend and self.check and not (query.is_nested or value.is_nested):
            return self.attend(query, key, value) if self.check(query, key, value) else None
        return None

    def note(self, given: tuple[Tensor, ...], *args: Tensor, **options: Any) -> None:
        """The op is about to get these arguments, for the `given` query, key and value."""
        if len(self.layers) > 1 or isinstance(options["scale"], Tensor):
            return
        loaded, mask = kernel("flash_attention"), options["attn_mask"]
        form = None if mask is None else (mask.shape, mask.dtype, mask.requires_grad)
        modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
        key = (loaded, *[x.shape for x in given], modes, *(options | {"attn_mask": form}).items())
        check, direct = _layouts.get(key, (None, None))
        if not (check and check(*given)):
            if len(_layouts) >= _MOST_LAYOUTS:
                _layouts.clear()
            check, direct = _layouts[key] = _prepared(loaded, given, args, options)
        self.check, self.attend = check, direct and direct(*args, mask)


def _prepared(
    loaded: Kernel, given: tuple[Tensor, ...], args: tuple[Tensor, ...], options: dict[str, Any]
) -> tuple[Any, Any]:
    """A test of the layouts, and what the backend has for them, if anything."""
    prepared = loaded.prepare(*args, **options)
    if not prepared.planning or len({*map(id, given)}) < len(given):
        return None, None
    shorten, check = getattr(prepared.route.function, "_heads_first", None), Guard(given).check
    if not (shorten and check) or prepared.planning[2].casts:
        return check, None
    return check, shorten(*prepared.placed, **prepared.options)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.repeats: dict[tuple[Any, ...], Repeat] = {}


_thread = _Thread()


def repeat_of(
    layer: Any, key: Any, mask: Any, settings: tuple[Any, ...], others: dict[str, Any]
) -> Repeat | None:
    """None for a call that takes more than its tensors and these settings to tell."""
    if others.get("output_attentions") or not OF_PACKED_CALLS.isdisjoint(others) or is_collecting():
        return None
    if type(key) is not Tensor or key.is_nested or dispatch_modes() or jit_tracing():
        return None
    if recording.active:  # which counts the op's calls
        return None
    version = None
    if mask is not None:  # a graph must hold the steps that make its bias
        if type(mask) is not Tensor or mask.is_inference():
            return None
        if torch.cuda.is_current_stream_capturing():
            return None
        version = version_of(mask)
    modes = getattr(layer, "is_causal", None), getattr(layer, "training", True)
    model = type(layer), id(getattr(layer, "config", None))
    kind = (model, key.shape, id(mask), version, torch.is_grad_enabled(), modes, settings)
    own, repeats = layer_id(layer), _thread.repeats
    repeat = repeats.get(kind)
    if repeat is None or own in repeat.layers:
        if len(repeats) >= _MOST_KINDS:
            repeats.clear()
        held = None if mask is None else weakref.ref(mask, lambda _: repeats.pop(kind, None))
        repeat = repeats[kind] = Repeat(set(), held)
    repeat.layers.add(own)
    return repeat
