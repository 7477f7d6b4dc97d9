"""What is known about a dense mask that we made for somebody else's interface.

The mask is always complete, so a note only saves time. It is lost if the mask is copied or changed.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.core.torch_private import version_of
from kernel_loader.extensions.core.waiting import graph_recording, is_capturing

_NOTES = WeakIdKeyDictionary()
_DERIVED = WeakIdKeyDictionary()


def attach_note(mask: Tensor, note: object) -> None:
    """Make the mask outside inference mode, whose tensors do not record that they changed."""
    if not is_traced() and not mask.is_inference():
        _NOTES[mask] = (version_of(mask), note, graph_recording())


def note_on(mask: Tensor) -> Any:
    """None in a traced program or a captured graph, which will be given other masks.

    A pass that is recorded for a graph keeps the notes on the masks that it makes itself.
    """
    if is_traced() or (entry := _NOTES.get(mask)) is None:
        return None
    if is_capturing(mask.device) and not (entry[2] and entry[2] is graph_recording()):
        return None
    return entry[1] if entry[0] == version_of(mask) and not mask.requires_grad else None


def layer_id(layer: object) -> int:
    """The same for a layer and for the stand-ins that share its children."""
    return id(getattr(layer, "_modules", layer))


def once_for_a_pass(
    mask: Tensor, layer: object, form: Hashable, derive: Callable[[], Tensor]
) -> Tensor:
    """What `derive` makes of the mask, shared by the layers of one pass. It goes with the mask.

    A pass ends when a layer comes round again: a tensor does not record every change, and a graph
    must capture the steps that its warm-up has already run.
    """
    if is_traced() or mask.is_inference():
        return derive()
    key = (form, version_of(mask), is_capturing(mask.device), torch.is_inference_mode_enabled())
    entry: tuple[Any, set[int], Tensor] | None = _DERIVED.get(mask)
    if entry is None or entry[0] != key or layer_id(layer) in entry[1]:
        entry = _DERIVED[mask] = (key, set(), derive())
    entry[1].add(layer_id(layer))
    return entry[2]
