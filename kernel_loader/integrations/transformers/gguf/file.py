"""Reading the tensors of a GGUF file, or of all the parts of a split one, one at a time."""

import os
import re
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from kernel_loader.integrations.transformers.gguf.header import Stored, read_header

Shape = tuple[int, ...]
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class GgufFile:
    def __init__(self, path: str) -> None:
        self.metadata, self._tensors = read_header(path)
        if (count := self.metadata.get("split.count", 1)) not in (0, 1):
            self.metadata, self._tensors = _read_parts(path, count)
        self.architecture = str(self.metadata.get("general.architecture"))
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

    def format(self, name: str) -> str:
        return str(self._tensors[name].kind.name.lower())

    def drop(self, *prefixes: str) -> None:
        """Takes tensors out of `shapes`, whose every one must find a place in the model."""
        self.shapes = {n: shape for n, shape in self.shapes.items() if not n.startswith(prefixes)}

    def take(self, name: str) -> Tensor:
        """For a tensor that is a setting."""
        del self.shapes[name]
        return self.floats(name).float()

    def bytes(self, name: str) -> Tensor:
        """In as many rows as the tensor has. They are read, because a mapping stays resident."""
        tensor = self._tensors[name]
        data = torch.empty(tensor.size, dtype=torch.uint8)
        with open(tensor.path, "rb") as file:
            file.seek(tensor.start)
            if file.readinto(data.numpy().data) != tensor.size:
                raise ValueError(f"it was cut short at {name} while it was being read")
        return data.view(*tensor.shape[:-1], -1)

    def floats(self, name: str) -> Tensor:
        """In the file's own precision, or from blocks in float32."""
        data, kind = self.bytes(name), self._tensors[name].kind
        if self.format(name) in FLOATS:
            values = data.view(FLOATS[self.format(name)])
        else:
            try:
                with np.errstate(all="ignore"):
                    values = torch.from_numpy(gguf.dequantize(data.numpy(), kind))
            except NotImplementedError:
                raise ValueError(f"{name} is in {kind.name}, which cannot be unpacked") from None
        if not all(extreme.isfinite() for extreme in values.aminmax()):
            raise ValueError(f"it is damaged: {name} has a value that is not finite")
        return values


def _read_parts(path: str, count: Any) -> tuple[dict[str, Any], dict[str, Stored]]:
    """`path` is that of any part. The first holds the metadata."""
    named = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path, re.DOTALL)
    if not named or int(named[2]) != count:
        raise ValueError(
            f"it is one of {count} parts of a split file, but its name does not lead to the "
            "others; the names must end as in -00001-of-00002.gguf"
        )
    first: dict[str, Any] = {}
    tensors: dict[str, Stored] = {}
    for number in range(count):
        part = f"{named[1]}-{number + 1:05}-of-{named[2]}.gguf"
        try:
            if not os.path.isfile(part):
                raise ValueError("it is missing")
            metadata, own = read_header(part, first.get("general.alignment"))
            if (metadata.get("split.no"), metadata.get("split.count")) != (number, count):
                raise ValueError("its split.no or split.count does not match its name")
            if first and (key := _disagreement(first, metadata)):
                raise ValueError(f"it is of another file, by its {key}")
            if twice := own.keys() & tensors.keys():
                raise ValueError(f"an earlier part has {min(twice)} too")
        except ValueError as error:
            raise ValueError(f"in its part {os.path.basename(part)}: {error}") from None
        first = first or metadata
        tensors |= own
    if (stated := first.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ValueError(f"its parts hold {len(tensors)} tensors, but should hold {stated}")
    return first, tensors


def _disagreement(first: dict[str, Any], later: dict[str, Any]) -> str | None:
    """Later parts repeat few keys: often just the count of tensors."""
    shared = first.keys() & later.keys() - {"split.no"}
    return min((key for key in shared if first[key] != later[key]), default=None)
