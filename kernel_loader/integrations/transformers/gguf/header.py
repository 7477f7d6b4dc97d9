"""The header of one GGUF file. Each count is checked against the file's size before it is used."""

import math
import os
import struct
from typing import Any, BinaryIO, NamedTuple

import gguf

# By the number of a value's type: its code for `struct`.
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LEAST_KEY_BYTES, _LEAST_TENSOR_BYTES = 13, 24
_MOST_ITEMS = 1 << 23  # far above any vocabulary; a large file could hold a hundred times as many
_MOST_DIMS = 4


class Stored(NamedTuple):
    path: str
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    start: int
    size: int


def read_header(path: str, other_alignment: Any = None) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The metadata and the tensors. A later part of a split file may have the first's alignment."""
    with open(path, "rb") as file:
        reader = _Reader(file)
        try:
            metadata, tensors = reader.tables(path)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its header is damaged or cut short ({error})") from None
        end_of_header, size = file.tell(), reader.size

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise ValueError(f"it is damaged: its general.alignment is {alignment!r}")
    if other_alignment and "general.alignment" not in metadata:  # writers differ, so go by the size
        last = max((tensor.start + tensor.size for tensor in tensors.values()), default=0)
        if _padded(end_of_header, other_alignment) + _padded(last, other_alignment) == size:
            alignment = other_alignment
    first, end = _padded(end_of_header, alignment), 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
        if tensor.start < end or tensor.start % alignment:
            raise ValueError(f"it is damaged: {name} is not where a tensor can start")
        end = tensor.start + tensor.size
        if first + end > size:
            raise ValueError(f"its tensors are damaged or cut short ({name} ends past the file)")
    return metadata, {name: t._replace(start=first + t.start) for name, t in tensors.items()}


def _padded(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = self._left = os.fstat(file.fileno()).st_size

    def tables(self, path: str) -> tuple[dict[str, Any], dict[str, Stored]]:
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not start as a GGUF file does")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}; only little-endian 2 and 3 are read")
        tensor_count = self._count("tensors", _LEAST_TENSOR_BYTES)
        metadata: dict[str, Any] = {}
        for _ in range(self._count("keys", _LEAST_KEY_BYTES)):
            key = self._new_name(metadata)
            (metadata[key],) = self._values(self._number("I"), 1)
        tensors: dict[str, Stored] = {}
        for _ in range(tensor_count):
            name = self._new_name(tensors)
            tensors[name] = self._tensor(name, path)
        return metadata, tensors

    def _tensor(self, name: str, path: str) -> Stored:
        if not 0 < (dims := self._number("I")) <= _MOST_DIMS:
            raise ValueError(f"{name} has {dims} dimensions")
        shape = tuple(self._number("Q") for _ in range(dims))[::-1]
        kind = gguf.GGMLQuantizationType(self._number("I"))
        values, size = gguf.GGML_QUANT_SIZES[kind]
        if shape[-1] % values or 0 in shape:
            raise ValueError(f"{name} has shape {shape}, which does not fill blocks of {kind.name}")
        return Stored(path, kind, shape, self._number("Q"), math.prod(shape) // values * size)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._text() for _ in range(count)]
        if kind == _ARRAY:
            return [self._array() for _ in range(count)]
        if kind not in _CODES:
            raise ValueError(f"a value has the unknown type {kind}")
        layout = struct.Struct(f"<{count}{_CODES[kind]}")
        return [*layout.unpack(self._bytes(layout.size))]

    def _array(self) -> list[Any]:
        kind = self._number("I")
        return self._values(kind, self._count("items", struct.calcsize(_CODES.get(kind, "Q"))))

    def _count(self, what: str, least_bytes: int) -> int:
        count = self._number("Q")
        if count > min(self._left // least_bytes, _MOST_ITEMS):
            raise ValueError(f"it claims {count} {what} in {self.size} bytes")
        return count

    def _new_name(self, known: dict[str, Any]) -> str:
        if (name := self._text()) in known:
            raise ValueError(f"it has {name!r} twice")
        return name

    def _text(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> int:
        return int.from_bytes(self._bytes(struct.calcsize(code)), "little")

    def _bytes(self, count: int) -> bytes:
        if count > self._left:
            raise ValueError(f"it ends {count - self._left} bytes early")
        self._left -= count
        return self._file.read(count)
