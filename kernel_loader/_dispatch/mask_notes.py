"""What is known about a dense mask that we made for somebody else's interface.

The mask is always complete, so a note only saves time. It is lost if the mask is copied or changed.
"""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kernel_loader.extensions.core.modes import is_traced
from kernel_loader.extensions.core.torch_private import version_of
from kernel_loader.extensions.core.waiting import is_capturing

_NOTES = WeakIdKeyDictionary()


def attach_note(mask: Tensor, note: object) -> None:
    """Make the mask outside inference mode, whose tensors do not record that they changed."""
    if not is_traced() and not mask.is_inference():
        _NOTES[mask] = (version_of(mask), note)


def note_on(mask: Tensor) -> Any:
    """None in a traced program or a captured graph, which will be given other masks."""
    if is_traced() or (entry := _NOTES.get(mask)) is None or is_capturing(mask.device):
        return None
    return entry[1] if entry[0] == version_of(mask) and not mask.requires_grad else None
