"""The formula, sample calls and benchmarks of `kv_cache_write`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import (
    Arguments,
    Benchmark,
    Case,
    Draw,
    GpuBenchmark,
)


def textbook(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    check_indices: bool = True,
) -> None:
    for token, slot in enumerate(slots.tolist()):
        if slot != -1:
            where = divmod(slot, k_cache.shape[1])
            k_cache[where], v_cache[where] = k[token], v[token]


def write_case(
    name: str,
    slots: Sequence[int],
    cache: tuple[int, int, int, int],
    step: int = 1,
    **options: bool,
) -> Case:
    def make(draw: Draw) -> Arguments:
        new = (len(slots), *cache[2:])
        shapes = {"k": new, "v": new, "k_cache": cache, "v_cache": cache}
        tensors = {key: draw(*shape)[..., ::step] for key, shape in shapes.items()}
        tensors["slots"] = torch.tensor(slots, dtype=torch.int64, device=draw.device)
        return {**tensors, **options}

    return Case(name, make)


CASES = (
    write_case("scattered", (17, 0, -1, 5, 20), (3, 7, 2, 24)),
    write_case("strided", (3, 2), (4, 1, 3, 10), step=2),
    write_case("same_slot_twice", (4, 1, 4, -1), (2, 4, 1, 8)),
    write_case("all_skipped", (-1, -1), (2, 4, 1, 8)),
    write_case("no_tokens", (), (2, 4, 1, 8)),
    write_case("many", range(10, 310), (20, 16, 2, 64)),
)


def probe(call: Call) -> Case:
    return write_case("probe", (17, 0, -1, 5, 40), (3, 16, 2, 32))


def _index_copy(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **_: bool
) -> Callable[[], None]:
    keys, values = k_cache.flatten(0, 1), v_cache.flatten(0, 1)

    def write() -> None:
        keys.index_copy_(0, slots, k)
        values.index_copy_(0, slots, v)

    return write


def _on_a_gpu(tokens: int, group: str) -> GpuBenchmark:
    slots, cache = range(0, 2 * tokens, 2), (tokens // 8, 16, 8, 128)
    return GpuBenchmark(
        write_case(f"{tokens} tokens, 8,128, unchecked", slots, cache, check_indices=False),
        {"index_copy": _index_copy},
        group=group,
        elements_copied=2 * tokens * 8 * 128 if group == "gpu" else None,
    )


BENCHMARKS = (
    *(
        Benchmark(
            write_case(f"{tokens} tokens, 8,128", range(0, 2 * tokens, 2), (256, 16, 8, 128)),
            {"index_copy": _index_copy},
            group="kv_cache_write",
        )
        for tokens in (8, 2048)
    ),
    _on_a_gpu(16384, "gpu"),
    _on_a_gpu(32, "gpu-host"),
)
