"""Starting a Triton kernel, and the facts of a GPU by which its work is divided."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.runtime import kept
from kernel_loader.extensions.shared.triton.direct import run_recorded


class GpuFacts(NamedTuple):
    arch: str  # such as "sm90" or "gfx942"
    processors: int
    shared_bytes: int  # the most that one program may use

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


# For CPU tensors. It has few processors, as each program is slow, yet enough to split work.
INTERPRETER = GpuFacts("sm90", 4, 227 * 1024)


def gpu_of(tensor: Tensor) -> GpuFacts:
    return _facts(tensor.get_device()) if tensor.is_cuda else INTERPRETER


def launch(kernel: Any, grid: tuple[int, ...], on: Tensor, *arguments: Any, **named: Any) -> None:
    """Run on the device of `on`, in its current stream. A grid with no programs runs nothing.

    Only the first of a grid's sizes may pass 65,535.
    """
    if 0 in grid:
        return
    run = kernel.run if kept.thread.recorder is None else functools.partial(run_recorded, kernel)
    if on.is_cuda and on.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(on):  # Triton launches on the current device
            run(*arguments, grid=grid, warmup=False, **named)
    else:
        run(*arguments, grid=grid, warmup=False, **named)


# Keywords for a launch whose `tl.device_assert` must be compiled in, without Triton's other checks.
WITH_ASSERTIONS = {"debug": True, "sanitize_overflow": False}


@functools.cache
def _facts(index: int) -> GpuFacts:
    found: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return GpuFacts(found.gcnArchName.partition(":")[0], found.multi_processor_count, 64 * 1024)
    arch = f"sm{found.major}{found.minor}"
    return GpuFacts(arch, found.multi_processor_count, found.shared_memory_per_block_optin)
