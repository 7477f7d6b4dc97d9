"""Memory for a model's state on a GPU, which the next sequence gets at the same addresses.

So it can use the same graphs. Memory is handed out again only when no tensor lies in it any more.
"""

import math
import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from kernel_loader._replay.capture import api_of, memory_of
from kernel_loader.extensions.core.torch_private import is_unused

_SHARE = 1 / 16  # of a device's memory, that a model may keep
_MOST_ALIKE = 2  # a caller may hold its last cache while it makes the next


class Shelf:
    def __init__(self) -> None:
        self._kept: dict[Any, list[UntypedStorage]] = {}  # the longest unused come first
        self.nbytes = 0
        self._lock = threading.Lock()

    def take(
        self, slot: Hashable, shape: tuple[int, ...], like: Tensor, siblings: int
    ) -> Tensor | None:
        """Zeros. None if memory is too short for `siblings` such tensors, as a model needs."""
        device, nbytes = like.device, math.prod(shape) * like.itemsize
        # Work that is still queued on the memory is in this stream, and so comes first.
        key = slot, nbytes, api_of(device).current_stream(device)
        with self._lock, torch.inference_mode(False):
            self._kept[key] = alike = self._kept.pop(key, [])
            for storage in filter(is_unused, alike):
                strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
                return like.new_empty(0).set_(storage, 0, shape, strides).zero_()
            if not _is_spare(device, 2 * siblings * nbytes):
                return None
            try:
                made = torch.zeros(shape, dtype=like.dtype, device=device)
            except torch.OutOfMemoryError:
                return None
            most = _SHARE * memory_of(device)
            if siblings * nbytes <= most and len(alike) < _MOST_ALIKE:
                alike.append(made.untyped_storage())
                self.nbytes += nbytes
            for oldest in [*self._kept] if self.nbytes > most else ():
                if self.nbytes > most:
                    self.nbytes -= sum(each.nbytes() for each in self._kept.pop(oldest, ()))
            return made

    def clear(self) -> None:
        """It takes no lock, since a finalizer may call it within `take`."""
        self._kept, self.nbytes = {}, 0


def _is_spare(device: torch.device, nbytes: int) -> bool:
    api = api_of(device)
    free = api.mem_get_info(device)[0]
    return bool(
        nbytes <= free
        or nbytes <= free + api.memory_reserved(device) - api.memory_allocated(device)
    )
