"""Sparing a step the checks of whole lists, while its tensors are laid out as in the last step.

Nothing here keeps a tensor or an address, so memory is freed and replaced as if it were not here.
"""

from typing import Any

from torch import Tensor

from kernel_loader._dispatch.kernel import Prepared
from kernel_loader._dispatch.ops import kernel
from kernel_loader._dispatch.routing import Route
from kernel_loader.extensions.ops.optimizers import OPS
from kernel_loader.extensions.ops.optimizers.layouts import Flat, lie_alike, sizes_of

Lists = dict[str, list[Tensor]]  # by the op's names for them


class Repeats:
    """The calls of an op. After the first, a `Guard` must have passed their lists."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._sizes: tuple[int, ...] | None = None  # empty unless the lists lie alike

    def prepare(self, lists: Lists, settings: dict[str, Any]) -> Prepared:
        """As `Kernel.prepare`. The settings must be checked already."""
        loaded, given = kernel(self._op), lists | settings
        contract: Any = loaded._contract
        options = {name: value for name, value in given.items() if contract._is_set(name, value)}
        key = (loaded, *options, *map(type, options.values()))
        if (route := self._routes.get(key)) is None:
            prepared = loaded.prepare(**given)
            if prepared.route.lasting and contract.declaration in OPS:  # others may check anything
                self._routes[key] = prepared.route
            return prepared
        if self._sizes is None:
            self._sizes = sizes_of(lists["grads"]) if lie_alike(lists) else ()
        if self._sizes:
            options |= {name: Flat(tensors, self._sizes) for name, tensors in lists.items()}
        return Prepared(route, tuple(map(options.pop, contract.positional)), options, None)
