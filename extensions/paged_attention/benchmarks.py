"""Rows of `kernel-loader bench` for `paged_attention`."""

from collections.abc import Callable

from torch import Tensor

from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.flash_attention.cpu_backend import FlashAttentionCpu
from kernel_loader.extensions.flash_attention.rivals import sdpa
from kernel_loader.extensions.paged_attention.cases import gathered, paged_case


def _contiguous(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor
) -> Callable[[], Tensor]:
    """Our own decode, on the same keys laid out in order."""
    k, v = (gathered(cache, block_table[0], int(seq_lens[0])) for cache in (k_cache, v_cache))
    if not q.is_cpu:
        return sdpa(q, k, v)
    attention = FlashAttentionCpu().load()
    return lambda: attention(q, k, v)


BENCHMARKS = tuple(
    Benchmark(
        paged_case(f"32/8,{keys},128 blocks 16", (keys,), 1, (32, 8), 128, 16),
        {"contiguous": _contiguous},
        group="paged",
        elements_read=2 * keys * 8 * 128,
    )
    for keys in (4096, 32768)
)
