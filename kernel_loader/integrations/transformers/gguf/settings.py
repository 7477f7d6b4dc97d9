"""The settings of a GGUF file's architecture. Each is honoured, or refused by its name."""

import math
from typing import Any

import gguf

_SPECIFIED = {
    key.removeprefix("{arch}.")
    for group in vars(gguf.Keys).values()
    if isinstance(group, type)
    for key in vars(group).values()
    if isinstance(key, str) and key.startswith("{arch}.")
}


class Settings:
    """Reading a key takes it, so those that are left at the end were not honoured."""

    def __init__(self, metadata: dict[str, Any], architecture: str) -> None:
        self._prefix = prefix = f"{architecture}."
        self._left = {
            k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)
        }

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

    def require(self, key: str, *harmless: Any) -> None:
        """For a setting that the model lacks, and these values of which change nothing."""
        if key in self._left and not any(_is_same(self._left[key], one) for one in harmless):
            self.refuse(key, self._left[key])
        self.take(key)

    def refuse(self, key: str, value: Any) -> None:
        raise ValueError(f"its {self._prefix}{key} is {value!r}, which is not supported")

    def refuse_the_rest(self) -> None:
        """Zeros switch a feature off. A key of the writer's own invention changes no model."""
        for key, value in self._left.items():
            is_on = any(value) if isinstance(value, list) else value
            if is_on and (key in _SPECIFIED or key.startswith(("rope.", "attention."))):
                self.refuse(key, value)


def _is_same(value: Any, wanted: Any) -> bool:
    if isinstance(value, float) and isinstance(wanted, int | float):  # stored in float32
        return math.isclose(value, wanted, rel_tol=1e-6)
    return bool(value == wanted)
