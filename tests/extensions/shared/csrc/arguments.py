"""A kernel's packed argument (csrc/unpack.h), with all the memory that it leads to."""

import ctypes
import struct

import torch

from kernel_loader.extensions.runtime import native

_HEADER = struct.Struct("PPq")
_HOST = struct.Struct("2P5P64s")
_ACCESSOR = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
_ITEM_BYTES = [0, *(getattr(torch, name).itemsize for name in native.DTYPES)]


class Argument:
    """A copy in which each handle points to a `Described` of runner.cpp, not to torch's tensor.

    `pointers` has, by the address of each pointer, the addresses that its target spans.
    """

    def __init__(self, packed, fields):
        self.pointers, self._buffers = {}, []
        self.span = self._copy(packed)
        start, (host, letters, _) = self.span[0], _HEADER.unpack_from(packed)
        host = ctypes.string_at(host, _HOST.size)
        _, _, *accessors, self._dtypes = _HOST.unpack(host)
        self._accessors = [_ACCESSOR(address) for address in accessors]
        self.pointers[start] = self._copy(host)
        self.pointers[start + 8] = (letters, letters + len(fields) + 1)
        for index, (name, kind) in enumerate(fields.items()):
            offset = _HEADER.size + 8 * index
            if kind.endswith("Tensor") and any(packed[offset : offset + 8]):
                self._describe(start + offset, is_table=name == "table")

    def _copy(self, content):
        self._buffers.append(ctypes.create_string_buffer(content, len(content)))
        start = ctypes.addressof(self._buffers[-1])
        return start, start + len(content)

    def _describe(self, handle, is_table):
        answers = [ctypes.c_int64() for _ in self._accessors]
        asked = zip(self._accessors, answers, strict=True)
        failed = any(ask(handle, ctypes.byref(answer)) for ask, answer in asked)
        dims, sizes, strides, dtype, data = (0 if failed else answer.value for answer in answers)
        sizes, strides = _numbers_at(sizes, dims), _numbers_at(strides, dims)
        described = self._copy(struct.pack("6q", failed, dims, dtype, 0, 0, 0))
        self.pointers[handle] = described
        self.pointers[described[0] + 24] = self._copy(struct.pack(f"{dims}q", *sizes))
        self.pointers[described[0] + 32] = self._copy(struct.pack(f"{dims}q", *strides))
        if data:
            last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
            length = (last + 1) * _ITEM_BYTES[self._dtypes[dtype]] * all(sizes)
            self.pointers[described[0] + 40] = (data, data + length)
            if is_table:
                self.pointers.update(_table_entries(data, *sizes))


def _table_entries(start, rows, width):
    """The addresses that the optimizers list in one tensor."""
    cells = _numbers_at(start, rows * width)
    for index, address in enumerate(cells[width:], width):
        if address and (column := index % width):
            size = cells[column] * _ITEM_BYTES[cells[index - column]]
            yield start + 8 * index, (address, address + size)


def _numbers_at(address, count):
    return struct.unpack(f"{count}q", ctypes.string_at(address, 8 * count))
