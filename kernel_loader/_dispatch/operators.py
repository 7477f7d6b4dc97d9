"""`register_operators`: making saved programs loadable."""

from kernel_loader._dispatch.loader import KernelLoader
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader.extensions.runtime.operators import operators_of
from kernel_loader.extensions.runtime.recipe import recipe_of


def register_operators() -> None:
    """Make every op known to torch, before `torch.export.load` or `torch.jit.load`.

    It builds nothing: a program's backends load when it first runs.
    """
    for op in REGISTRY.declarations().values():
        contract = op._contract()
        if op._outputs:
            operators_of(recipe_of(contract)).load_backend = _load


def _load(backend: str) -> None:
    KernelLoader().load(backend)
