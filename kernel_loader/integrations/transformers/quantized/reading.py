"""Reading a float checkpoint with only one of its tensors in memory at a time.

transformers maps its files, and each page that it has read would stay resident to the end.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import modeling_utils

_reading: weakref.WeakValueDictionary[str, "Checkpoint"] = weakref.WeakValueDictionary()


class Checkpoint:
    """For as long as it lives, transformers does not map these files."""

    def __init__(self, files: Iterable[Any], prefix: str) -> None:
        self._files = [file for file in map(str, files) if file.endswith(".safetensors")]
        self._prefix = f"{prefix}."  # of the base model, which the keys may lack or add
        _wrap_safe_open()
        _reading.update(dict.fromkeys(self._files, self))

    def read(self, key: str) -> Tensor | None:
        """Ahead of transformers. None if it is not stored under that name."""
        for path in self._files:
            with safe_open(path, framework="pt") as file:
                keys = {key, key.removeprefix(self._prefix), self._prefix + key} & {*file.keys()}
                if len(keys) == 1:
                    found: Tensor = file.get_tensor(*keys).clone()
                    return found
        return None


class _File:
    def __init__(self, file: Any) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self._file, key)


class _Slice:
    """safetensors' own would hold a whole tensor twice while it reads it."""

    def __init__(self, file: Any, key: str) -> None:
        self._file, self._key = file, key

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file.get_slice(self._key), name)

    def __getitem__(self, index: Any) -> Any:
        if index is ...:
            return self._file.get_tensor(self._key)
        return self._file.get_slice(self._key)[index]


@functools.cache
def _wrap_safe_open() -> None:
    if (stock := getattr(modeling_utils, "safe_open", None)) is None:
        return

    def wrapper(*args: Any, **keywords: Any) -> Any:
        if args and "backend" in keywords and str(args[0]) in _reading:
            return _File(stock(*args, **keywords | {"backend": "pread"}))
        return stock(*args, **keywords)

    vars(modeling_utils)["safe_open"] = wrapper
