"""Sparing a step the checks of whole lists, while its tensors are laid out as in the last step.

Nothing here keeps a tensor or an address, so memory is freed and replaced as if it were not here.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kernel_loader._dispatch import recording
from kernel_loader._dispatch.ops import kernel
from kernel_loader._dispatch.routing import Route
from kernel_loader.extensions.core.modes import is_traced, is_unobserved, watcher
from kernel_loader.extensions.core.torch_private import (
    TensorGuards,
    dispatch_modes,
    functorch_active,
)
from kernel_loader.extensions.ops.optimizers import OPS
from kernel_loader.extensions.ops.optimizers.layouts import Flat, lie_alike, sizes_of

Lists = dict[str, list[Tensor]]  # by the op's names for them


class Guard:
    """Tells whether tensors have the types, dtypes, devices, shapes and strides that these have.

    It also compares lazy negation and autocast, and refuses a tensor that is given twice.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count, self._guards = len(tensors), None
        if TensorGuards and is_unobserved(tensors) and not watcher():
            self._guards = TensorGuards(
                *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )

    def passes(self, tensors: Sequence[object]) -> bool:
        if is_traced() or dispatch_modes() or functorch_active() or watcher():
            return False
        return bool(self._guards and len(tensors) == self._count and self._guards.check(*tensors))


class Caller:
    """Calls an op. After its first call, a `Guard` must have passed the lists that it is given."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._sizes: tuple[int, ...] | None = None  # empty unless the lists lie alike

    def prepared(self, lists: Lists, settings: dict[str, Any]) -> Callable[[], Any]:
        """The call, checked and routed but not yet made. The settings must be checked already."""
        loaded, given = kernel(self._op), lists | settings
        contract: Any = loaded._contract
        options = {name: value for name, value in given.items() if contract._is_set(name, value)}
        key = (loaded, *options, *map(type, options.values()))
        if route := self._routes.get(key):
            if self._sizes is None:
                self._sizes = sizes_of(lists["grads"]) if lie_alike(lists) else ()
            if self._sizes:
                options |= {name: Flat(tensors, self._sizes) for name, tensors in lists.items()}
            placed = tuple(map(options.pop, contract.positional))
        else:
            (call, placed, options), checked = loaded._check((), given)
            route = loaded._router.route(call, checked and checked.values)
            if route.lasting and contract.declaration in OPS:  # another's may check anything
                self._routes[key] = route

        def run() -> Any:
            if recording.active:
                loaded._record(route)
            return route.function(*placed, **options)

        return run
