"""The settings of a GGUF file's architecture. Each is honoured, or refused by its name."""

import math
from typing import Any, NoReturn

import gguf

from kernel_loader.integrations.transformers.gguf.file import GgufFile

_SPECIFIED = {"hidden_activation"} | {
    key.removeprefix("{arch}.")
    for group in vars(gguf.Keys).values()
    if isinstance(group, type)
    for key in vars(group).values()
    if isinstance(key, str) and key.startswith("{arch}.")
}


class Settings:
    """Reading a key takes it, so those that are left at the end were not honoured."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self._prefix = file, f"{file.architecture}."
        self._left = {
            key.removeprefix(self._prefix): value
            for key, value in file.metadata.items()
            if key.startswith(self._prefix)
        }
        self._blocks = self.count("block_count")
        if self._blocks > len(file.shapes):
            raise ValueError(f"it has {len(file.shapes)} tensors for {self._blocks} layers")
        # The last blocks may only draft tokens for speculative decoding.
        self.layers = self._blocks - (drafting := self.count("nextn_predict_layers", 0))
        if self.layers <= 0:
            self.refuse("nextn_predict_layers", drafting)
        file.drop(*(f"blk.{block}." for block in range(self.layers, self._blocks)))

    def has(self, tensor: str) -> bool:
        """Whether some layer has it."""
        return any(f"blk.{layer}.{tensor}" in self.file.shapes for layer in range(self.layers))

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self.take(key)

    def number(self, key: str, default: float | None = None) -> Any:
        """A positive one. Writers put 0 for one that is not set."""
        value = self.take(key)
        if isinstance(value, list) and value and value == value[:1] * len(value):  # one a layer
            value = value[0]
        if value in (None, 0) and default is not None:
            return default
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(
                f"its metadata describes no model: {self._prefix}{key} is {value!r}, "
                "not a positive number"
            )
        return value

    def count(self, key: str, default: int | None = None) -> int:
        if not isinstance(value := self.number(key, default), int):
            self.refuse(key, value)
        return value

    def by_layer(self, key: str) -> list[bool]:
        """The layers for which the key is not 0. Their value stays, for `count` to take."""
        values = self.take(key)
        if not isinstance(values, list):
            values = [values] * self._blocks
        if len(values) != self._blocks:
            self.refuse(key, values)
        self._left[key] = [value for value in values[: self.layers] if value] or None
        return [bool(value) for value in values[: self.layers]]

    def flags(self, key: str, period: int) -> list[bool]:
        """One for each layer. A number n, or `period` if there is none, clears each nth."""
        flags = self.take(key, period)
        if isinstance(flags, int):
            return [not flags or (layer + 1) % flags != 0 for layer in range(self.layers)]
        if not isinstance(flags, list) or len(flags) != self._blocks:
            self.refuse(key, flags)
        return [bool(flag) for flag in flags[: self.layers]]

    def require(self, key: str, *harmless: Any) -> None:
        """For a setting that the model lacks, and these values of which change nothing."""
        if key in self._left and not any(_is_same(self._left[key], one) for one in harmless):
            self.refuse(key, self._left[key])
        self.take(key)

    def refuse(self, key: str, value: Any) -> NoReturn:
        raise ValueError(f"its {self._prefix}{key} is {value!r}, which is not supported")

    def refuse_the_rest(self) -> None:
        """Zeros switch a feature off, and a text under a key of the writer's own is a note.

        Any other key may be newer than the gguf package.
        """
        for key, value in self._left.items():
            is_on = any(value) if isinstance(value, list) else value
            is_known = key in _SPECIFIED or key.startswith(("rope.", "attention."))
            if is_on and (is_known or not isinstance(value, str)):
                self.refuse(key, value)


def _is_same(value: Any, wanted: Any) -> bool:
    if isinstance(value, float) and isinstance(wanted, int | float):  # stored in float32
        return math.isclose(value, wanted, rel_tol=1e-6)
    return bool(value == wanted)
