"""The description of a call: all that dispatch may depend on."""

from typing import NamedTuple


class Call(NamedTuple):
    """Hashable and free of exact lengths, so that one routing decision serves many calls."""

    device: str  # the device type, such as "cuda"
    device_index: int | None
    dtype: str  # such as "bfloat16"
    features: tuple[str, ...] = ()  # what a backend must declare, such as "causal" or "backward"
    options: tuple[str, ...] = ()  # the keywords that the backend will be given
    head_dim: int | None = None
    value_dim: int | None = None
    size: str | None = None  # a coarse class of shape; None if torch.compile leaves it open

    def __str__(self) -> str:
        index = "" if self.device_index is None else f":{self.device_index}"
        return ", ".join([f"{self.dtype} {self.device}{index}", *self.features])
