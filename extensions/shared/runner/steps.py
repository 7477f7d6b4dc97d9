"""A list of calls of native kernels, in the form that runner.cpp walks."""

import ctypes
import functools
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from kernel_loader.extensions.core.arguments import DTYPE_NAMES
from kernel_loader.extensions.runtime.native import DTYPES, NativeLibrary, address_of
from kernel_loader.extensions.shared.runner import Runner


class Place(NamedTuple):
    """A tensor that starts `offset` bytes after one of the addresses that a run is given."""

    base: int
    offset: int
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]


@functools.cache
def library() -> NativeLibrary:
    """Raises `RefusalError` if it cannot be built."""
    return NativeLibrary(Runner().build_jit())


class Steps:
    """It never changes, so any number of threads may run it at once."""

    def __init__(self, calls: Sequence[tuple[Any, Sequence[Any]]], together: bool) -> None:
        """Each call is a kernel and its fields' values. `together` asks for all threads."""
        self._kernels = {kernel for kernel, _ in calls}  # which own the memory of their letters
        self._places, starts = array("q"), dict[Place, int]()
        for place in _places_in(calls):
            if place not in starts:
                starts[place] = len(self._places)
                dtype = DTYPES.index(DTYPE_NAMES[place.dtype]) + 1
                head = (place.base, place.offset, dtype, len(place.size))
                self._places.extend((*head, *place.size, *place.stride))
        first, self._words = self._places.buffer_info()[0], array("q")
        for kernel, values in calls:
            fields = (first + 8 * starts[v] if type(v) is Place else _plain(v) for v in values)
            call = (3 + len(values), address_of(kernel.entry), ctypes.addressof(kernel.letters))
            self._words.frombytes(struct.pack(f"qPP{kernel.formats}", *call, *fields))
        self.nbytes = 8 * (len(self._places) + len(self._words))
        self._run = functools.partial(library().run, *self._words.buffer_info(), together=together)

    def run(self, bases: "array[int]") -> None:
        """Raises what the first kernel that fails would."""
        self._run(bases.buffer_info()[0])


def _places_in(calls: Iterable[tuple[Any, Sequence[Any]]]) -> Iterable[Place]:
    return (value for _, values in calls for value in values if type(value) is Place)


def _plain(value: Any) -> Any:
    return 0 if value is None else value
