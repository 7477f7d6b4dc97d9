"""The description of a call: all that routing may depend on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

BY_ELEMENTS = "by elements"
# Features that come from torch's global state. A backend need not declare these, and is given such
# calls unless it refuses them itself. Timings are shared across them.
_MODES = ("deterministic",)


class Call(NamedTuple):
    """Hashable and free of exact lengths, so that one routing decision serves many calls."""

    device: str  # the device type, such as "cuda"
    device_index: int | None
    dtype: str  # such as "bfloat16"
    features: tuple[str, ...] = ()  # such as "backward"
    options: tuple[str, ...] = ()  # the keywords that the backend will be given
    # For each attribute that a backend may set as a limit, the values that must be in it.
    limits: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    size: str | None = None  # a coarse class of shape; None if torch.compile leaves it open
    other_devices: tuple[str, ...] = ()
    other_dtypes: tuple[str, ...] = ()
    autocast: bool = False
    watcher: str | None = None  # a tool that understands only torch's own operators
    fallback: tuple[Any, ...] | None = None  # the fields of a looser Call, if all refuse this one

    @property
    def needs(self) -> tuple[str, ...]:
        """The features that a backend must declare, and that tuning tells apart."""
        return tuple(feature for feature in self.features if feature not in _MODES)

    def limit(self, attribute: str) -> tuple[Any, ...]:
        """The values that a backend's attribute of this name is held to."""
        return dict(self.limits).get(attribute, ())

    def __str__(self) -> str:
        index = "" if self.device_index is None else f":{self.device_index}"
        dtypes = " and ".join([self.dtype, *self.other_dtypes])
        devices = " and ".join([f"{self.device}{index}", *self.other_devices])
        watched = [f"under {self.watcher}"] if self.watcher else []
        return ", ".join([f"{dtypes} {devices}", *self.features, *watched])


class Growth(NamedTuple):
    """Dimensions that hold one length, which changes from call to call.

    The check would find the same facts for any length from `least` to `most`, whatever the
    strides of these tensors.
    """

    dims: Mapping[str, int]  # by argument
    least: int
    most: int


class Facts(NamedTuple):
    """What an op's check found. It holds for every call with the same layout and settings.

    A backend that declares `features` must list each of these. Every op also has "backward",
    "forward_ad", "subclass" and "dtensor". `tune` ranks by `size`. With `growth`, as in
    `Op.Growth({"k": 1, "v": 1}, least, most)`, a cache that grows is not checked again.
    """

    features: Sequence[str] = ()
    size: str | None = BY_ELEMENTS  # by default, a class of the first tensor's element count
    limits: Mapping[str, Any] | None = None  # by a backend's attribute: a value, or a tuple of them
    values: Mapping[str, Any] | None = None  # what backends get in place of these arguments
    views: Mapping[str, Callable[[Any], Any]] | None = None  # applied to these tensors on each call
    growth: Growth | None = None
    state: Callable[[], object] | None = None  # reads a global setting that the facts depend on
