"""Opening the layers that `enable` of release 0.1 wrapped."""

from typing import Any

from kernel_loader._patching.classes import route_attention
from kernel_loader._stored import stored


@stored
class _Forward:
    """What such a pickle holds as its layer's `forward`. It patches the layer, and calls it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.layer, self.replaced = state["layer"], state["replaced"]
        if state.get("enabled"):
            route_attention(self.layer, state["attention"])

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **keywords)
        return type(self.layer).forward(self.layer, *args, **keywords)
