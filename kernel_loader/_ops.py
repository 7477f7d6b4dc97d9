"""The default loader's kernels, by op name: how drop-ins, modules and optimizers reach them."""

from torch.compiler import is_dynamo_compiling

from kernel_loader._dispatch import Kernel
from kernel_loader._loader import KernelLoader
from kernel_loader._registry import REGISTRY
from kernel_loader.extensions.tracing import constant_result


class _Loaded:
    """Kernels as attributes: torch.compile sees one that appears mid-trace, unlike a dict's key."""


_registered: dict[str, object] = {}  # the registry's extensions, as the loaded kernels saw them


def kernel(op: str) -> Kernel:
    """`KernelLoader().load(op)`, loaded at first use and kept until an extension is registered."""
    if is_dynamo_compiling() or not hasattr(_Loaded, op) or _registered != REGISTRY._registered:
        _load(op)
    loaded: Kernel = getattr(_Loaded, op)
    return loaded


def forget() -> None:
    """Make the next use of each op see the environment and the registered extensions anew."""
    for op, loaded in list(vars(_Loaded).items()):
        if isinstance(loaded, Kernel):
            delattr(_Loaded, op)


@constant_result
def _load(op: str) -> None:
    """torch.compile runs this for real instead of tracing it."""
    if _registered != REGISTRY._registered:
        forget()
        _registered.clear()
        _registered.update(REGISTRY._registered)
    if not hasattr(_Loaded, op):
        setattr(_Loaded, op, KernelLoader().load(op))
