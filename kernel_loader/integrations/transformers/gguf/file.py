"""Reading the tensors of a GGUF file, one at a time."""

import struct
from collections.abc import Iterable
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers.integrations.gguf import read_gguf_metadata

_DAMAGE = (struct.error, ArithmeticError, LookupError, MemoryError, TypeError, ValueError)


class GgufFile:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self.metadata, _ = read_gguf_metadata(path)
        except _DAMAGE as error:
            raise ValueError(f"its header is damaged or cut short ({error})") from error
        try:
            reader = _TableReader(path)
        except _DAMAGE as error:
            raise ValueError(f"its tensors are damaged or cut short ({error})") from error
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.shapes = {t.name: tuple(reversed(t.shape.tolist())) for t in reader.tensors}
        end = reader.data_offset
        for tensor in sorted(reader.tensors, key=lambda tensor: tensor.data_offset):
            if tensor.data_offset < end or tensor.data_offset % int(reader.alignment):
                raise ValueError(f"it is damaged: {tensor.name} is not where a tensor can start")
            end = tensor.data_offset + tensor.n_bytes

        # A file in half precision has float32 norms. One with blocks computes in float32.
        others = " ".join({self.format(name) for name in self.shapes} - {"f32"})
        self.dtype = {"f16": torch.float16, "bf16": torch.bfloat16}.get(others, torch.float32)

    def format(self, name: str) -> str:
        return str(self._tensors[name].tensor_type.name.lower())

    def names_for(self, keys: Iterable[str], layers: int) -> dict[str, str]:
        """From the name that each state-dict key has in such a file, to that key."""
        architecture = gguf.MODEL_ARCH[self.metadata["general.architecture"].upper()]
        names = gguf.get_tensor_name_map(architecture, layers)
        return {names.get_name(key, (".weight", ".bias")) or key: key for key in keys}

    def rows(self, name: str) -> Any:
        """The tensor's bytes, in as many rows as it has. Read, because a mapping stays resident."""
        tensor = self._tensors[name]
        data = np.fromfile(self._path, np.uint8, tensor.n_bytes, offset=tensor.data_offset)
        return data.reshape(*self.shapes[name][:-1], -1)

    def floats(self, name: str) -> Tensor:
        kind = self._tensors[name].tensor_type
        try:
            with np.errstate(all="ignore"):
                values = torch.from_numpy(gguf.dequantize(self.rows(name), kind))
        except NotImplementedError:
            raise ValueError(f"{name} is in {kind.name}, which cannot be unpacked") from None
        if not values.isfinite().all():
            raise ValueError(f"it is damaged: {name} has a value that is not finite")
        return values


class _TableReader(gguf.GGUFReader):
    """Steps over the metadata's arrays: parsing a large vocabulary would take many seconds."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]
