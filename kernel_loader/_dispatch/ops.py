"""The default loader's kernels, by op name: how drop-ins, modules and optimizers reach them."""

from collections.abc import Callable, Collection
from typing import Any

from torch.compiler import is_dynamo_compiling

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._dispatch.plans import Plans
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader.extensions.core.generated import MISS
from kernel_loader.extensions.core.torch_private import constant_result


class _Loaded:
    """Kernels as attributes: torch.compile sees one that appears mid-trace, unlike a dict's key."""


_kernels: dict[str, Kernel] = {}
_plans = Plans()
_forgotten = [object()]
registered: dict[str, object] = {}  # the registry's extensions, as the loaded kernels saw them
left_to_torch: dict[tuple[Any, ...], bool] = {}  # what layers have found out about those kernels


def kernel(op: str) -> Kernel:
    """`KernelLoader().load(op)`, loaded at first use and kept until an extension is registered."""
    if is_dynamo_compiling() or op not in _kernels or registered != REGISTRY._registered:
        _load(op)
        loaded: Kernel = getattr(_Loaded, op)
        return loaded
    return _kernels[op]


def call_if(op: str, fits: Callable[..., bool], setting: Any, *args: Any) -> Any:
    """`kernel(op)(*args)` if `fits(setting, *args)`, and otherwise None.

    A yes is kept with the call's plan, so `fits` may read only the setting and what a plan tests:
    types, layouts, constants and modes.
    """
    if is_dynamo_compiling() or op not in _kernels or registered != REGISTRY._registered:
        return kernel(op)(*args) if fits(setting, *args) else None
    try:
        plans = _plans[op, args[0].numel(), fits, setting]
    except Exception:  # no plan, or no plain tensor comes first
        plans = ()
    for plan in plans:
        result = plan(*args)
        if result is not MISS:
            return result
    if not fits(setting, *args):
        return None
    prepared = _kernels[op].prepare(*args)
    if plan_made := prepared.plan():
        _plans.add((op, args[0].numel(), fits, setting), plan_made)
    return prepared.launch()


def call_kernel(op: str, *args: Any) -> Any:
    """`kernel(op)(*args)`, unless the op refuses these arguments, or its reference would serve.

    Then it returns None. This is for an op that joins steps which its caller can take one by one.
    """
    loaded, key = kernel(op), (op, args[0].numel(), len(args))
    for plan in _plans.get(key, ()):
        result = plan(*args)
        if result is not MISS:
            return result
    try:
        prepared = loaded.prepare(*args)
    except (TypeError, ValueError):
        return None
    declines = prepared.route.plain_torch
    _plans.add(key, prepared.plan(declines))
    return None if declines else prepared.launch()


def state() -> tuple[Collection[object], ...]:
    """What these hold changes whenever a call may get another backend."""
    return _forgotten, REGISTRY._registered.values()


def forget() -> None:
    """Make the next use of each op see the environment and the registered extensions anew."""
    _kernels.clear()
    _plans.clear()
    left_to_torch.clear()
    _forgotten[0] = object()
    for op, loaded in list(vars(_Loaded).items()):
        if isinstance(loaded, Kernel):
            delattr(_Loaded, op)


@constant_result
def _load(op: str) -> None:
    """torch.compile runs this for real instead of tracing it."""
    if registered != REGISTRY._registered:
        forget()
        registered.clear()
        registered.update(REGISTRY._registered)
    if op not in _kernels:
        loaded = KernelLoader().load(op)
        setattr(_Loaded, op, loaded)
        _kernels[op] = loaded
