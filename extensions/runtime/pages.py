"""Huge pages for memory that kernels stream through, which spares a page walk every 4 KiB."""

import contextlib
import mmap
import threading
import weakref

import torch
from torch import Tensor

_LEAST_BYTES, _SLAB_BYTES = 32 << 10, 64 << 20


class _Slab(threading.local):
    """Most weights are smaller than a huge page, so they share one mapping."""

    memory: mmap.mmap | None = None
    used = 0


_slab = _Slab()


def bytes_on_huge_pages(size: int) -> Tensor:
    """Unwritten CPU memory with a storage of its own. Linux alone has such pages."""
    if size < _LEAST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory, start = _slab.memory, _slab.used
    if memory is None or start + length > len(memory):
        memory, start = mmap.mmap(-1, max(length, _SLAB_BYTES), mmap.MAP_PRIVATE), 0
        with contextlib.suppress(OSError):  # a kernel that was built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    _slab.memory, _slab.used = memory, start + length
    view = memoryview(memory)[start : start + size]
    # Its neighbours keep the mapping alive, so it gives back its own pages.
    weakref.finalize(view, memory.madvise, mmap.MADV_DONTNEED, start, length).atexit = False
    return torch.frombuffer(view, dtype=torch.uint8)
