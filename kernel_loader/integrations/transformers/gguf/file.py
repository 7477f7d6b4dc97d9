"""Reading the tensors of a GGUF file, or of all the parts of a split one, one at a time."""

import os
import re
from collections.abc import Iterable
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from kernel_loader.integrations.transformers.gguf.header import Stored, read_header


class GgufFile:
    def __init__(self, path: str) -> None:
        self.metadata, self._tensors = read_header(path)
        if (count := self.metadata.get("split.count", 1)) not in (0, 1):
            self.metadata, self._tensors = _read_parts(path, count)
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}

        # A file in half precision has float32 norms. One with blocks computes in float32.
        others = " ".join({self.format(name) for name in self.shapes} - {"f32"})
        self.dtype = {"f16": torch.float16, "bf16": torch.bfloat16}.get(others, torch.float32)

    def format(self, name: str) -> str:
        return str(self._tensors[name].kind.name.lower())

    def names_for(self, keys: Iterable[str], layers: int) -> dict[str, str]:
        """From the name that each state-dict key has in such a file, to that key."""
        architecture = gguf.MODEL_ARCH[self.metadata["general.architecture"].upper()]
        names = gguf.get_tensor_name_map(architecture, layers)
        return {names.get_name(key, (".weight", ".bias")) or key: key for key in keys}

    def rows(self, name: str) -> Any:
        """The tensor's bytes, in as many rows as it has. Read, because a mapping stays resident."""
        tensor = self._tensors[name]
        data = np.fromfile(tensor.path, np.uint8, tensor.size, offset=tensor.start)
        return data.reshape(*self.shapes[name][:-1], -1)

    def floats(self, name: str) -> Tensor:
        kind = self._tensors[name].kind
        try:
            with np.errstate(all="ignore"):
                values = torch.from_numpy(gguf.dequantize(self.rows(name), kind))
        except NotImplementedError:
            raise ValueError(f"{name} is in {kind.name}, which cannot be unpacked") from None
        if not values.isfinite().all():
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
            if twice := own.keys() & tensors.keys():
                raise ValueError(f"an earlier part has {min(twice)} too")
        except ValueError as error:
            raise ValueError(f"in its part {os.path.basename(part)}: {error}") from None
        first = first or metadata
        tensors |= own
    if (stated := first.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ValueError(f"its parts hold {len(tensors)} tensors, but should hold {stated}")
    return first, tensors
