"""What the hardware could do at best, as calls to time beside a row."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from kernel_loader.extensions.core.checking.case import Benchmark
from kernel_loader.extensions.core.refusal import RefusalError
from kernel_loader.extensions.shared.probes import Probes
from kernel_loader.extensions.shared.probes.cpu import Probing

_GPU_SIDE = 8192


class Yardstick(NamedTuple):
    call: Callable[[], object]
    amount: float  # of arithmetic or bytes, in one call


def yardsticks(benchmark: Benchmark, dtype: str, device: torch.device) -> dict[str, Yardstick]:
    """Any of "peak", "read" and "copy". The last two move as many bytes as the row does, because
    bandwidth depends on which cache holds them."""
    found, kind = {}, getattr(torch, dtype)
    if benchmark.elements_copied:
        source = torch.ones(int(benchmark.elements_copied), dtype=kind, device=device)
        found["copy"] = Yardstick(source.clone, source.nbytes)  # allocates, as a kernel does
    if device.type == "cuda":
        return found | _gpu_limits(benchmark, kind, device)
    wanted = device.type == "cpu" and (benchmark.flops or benchmark.elements_read)
    if not wanted or (probes := _probes()) is None:
        return found
    if benchmark.flops:
        dot_products = dtype == "bfloat16" and probes.multiply_add(True) > 0
        call = functools.partial(probes.multiply_add, dot_products)
        found["peak"] = Yardstick(call, call())
    if benchmark.elements_read:
        memory = torch.ones(int(benchmark.elements_read), dtype=kind)
        call = functools.partial(probes.read, memory)
        found["read"] = Yardstick(call, call())
    return found


def _gpu_limits(
    benchmark: Benchmark, dtype: torch.dtype, device: torch.device
) -> dict[str, Yardstick]:
    """What torch's own matrix product and sum reach."""
    found = {}
    if benchmark.flops:
        # Random, since a GPU multiplies constants at a higher clock.
        square = torch.randn(_GPU_SIDE, _GPU_SIDE, dtype=dtype, device=device)
        found["peak"] = Yardstick(functools.partial(torch.mm, square, square.T), 2 * _GPU_SIDE**3)
    if benchmark.elements_read:
        memory = torch.ones(int(benchmark.elements_read) * dtype.itemsize // 4, device=device)
        found["read"] = Yardstick(memory.sum, memory.nbytes)
    return found


@functools.cache
def _probes() -> Probing | None:
    try:
        probing: Probing = Probes()._implementation()
    except RefusalError as error:
        warnings.warn(f"the peak and the bandwidth are not measured: {error}", stacklevel=1)
        return None
    return probing
