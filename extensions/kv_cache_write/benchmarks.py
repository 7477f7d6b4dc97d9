"""Rows of `kernel-loader bench` for `kv_cache_write`."""

from collections.abc import Callable

from torch import Tensor

from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.kv_cache_write.cases import write_case


def _index_copy(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
) -> Callable[[], None]:
    keys, values = k_cache.flatten(0, 1), v_cache.flatten(0, 1)

    def write() -> None:
        keys.index_copy_(0, slots, k)
        values.index_copy_(0, slots, v)

    return write


BENCHMARKS = tuple(
    Benchmark(
        write_case(f"{tokens} tokens, 8,128", range(0, 2 * tokens, 2), (256, 16, 8, 128)),
        {"index_copy": _index_copy},
        group="kv_cache_write",
    )
    for tokens in (8, 2048)
)
