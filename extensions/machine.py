"""Facts about a machine. Ranking reads only these, so tests can make machines up."""

import functools
import importlib.metadata
import sys
from typing import NamedTuple


class Device(NamedTuple):
    type: str
    index: int
    name: str


class Machine:
    """This machine, probed on demand. No probe builds anything or starts a device."""

    @functools.cached_property
    def accelerators(self) -> tuple[Device, ...]:
        import torch

        if torch.cuda.is_available():
            return tuple(Device("cuda", i, "GPU") for i in range(torch.cuda.device_count()))
        return ()

    @functools.cached_property
    def has_matrix_units(self) -> bool:
        """Whether torch multiplies bfloat16 on CPU units (AMX) that vector code cannot match."""
        import torch

        return bool(getattr(torch.cpu, "_is_amx_tile_supported", bool)())

    @property
    def platform(self) -> str:
        return sys.platform

    def package_version(self, distribution: str) -> str | None:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            return None


@functools.cache
def this_machine() -> Machine:
    return Machine()
