"""The formula, sample calls and benchmarks of `paged_attention`."""

from collections.abc import Callable, Sequence
from typing import Any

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
from kernel_loader.extensions.ops.attention.cpu import FlashAttentionCpu
from kernel_loader.extensions.ops.attention.samples.rivals import sdpa
from kernel_loader.extensions.ops.attention.samples.textbook import textbook as attention


def gathered(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """One sequence's tokens, as a batch of one."""
    tokens = torch.arange(length, device=cache.device)
    return cache[blocks[tokens // cache.shape[1]].long(), tokens % cache.shape[1]][None]


def textbook(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    alibi_slopes: Tensor | None = None,
    check_indices: bool = True,
    **options: Any,
) -> Tensor:
    out = q.new_zeros(*q.shape[:3], v_cache.shape[3])
    for b, length in enumerate(seq_lens.tolist()):
        k, v = (gathered(cache, block_table[b], length) for cache in (k_cache, v_cache))
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(q), -1)[b]
        out[b] = attention(q[b, None], k, v, causal=True, alibi_slopes=slopes, **options)[0]
    return out


def paged_case(
    name: str,
    lengths: Sequence[int],
    queries: int,
    heads: tuple[int, int],
    dim: int,
    block_size: int,
    *,
    value_dim: int | None = None,
    unused: float = torch.nan,
    **options: Any,
) -> Case:
    """Blocks are shuffled. Slots past a length hold `unused`; unused table entries hold -1."""

    def make(draw: Draw) -> Arguments:
        width = max([1, *(-(-length // block_size) for length in lengths)])
        order = torch.randperm(len(lengths) * width, generator=draw.generator, device="cpu")
        table = order.view(len(lengths), width).to(draw.device)
        seq_lens = torch.tensor(lengths, dtype=torch.int32, device=draw.device)
        positions = torch.arange(width * block_size, device=draw.device)
        past = (positions >= seq_lens[:, None]).view(len(order), block_size)
        past = past[table.flatten().argsort(), :, None, None]
        k_cache, v_cache = (
            draw(len(order), block_size, heads[1], size).masked_fill(past, unused)
            for size in (dim, value_dim or dim)
        )
        return {
            "q": draw(len(lengths), queries, heads[0], dim),
            "k_cache": k_cache,
            "v_cache": v_cache,
            "block_table": table.masked_fill(
                positions[::block_size] >= seq_lens[:, None], -1
            ).int(),
            "seq_lens": seq_lens,
            **{key: value(draw) if callable(value) else value for key, value in options.items()},
        }

    return Case(name, make)


_OPTIONS: Arguments = {
    "scale": 0.7,
    "window": (5, 0),
    "softcap": 1.5,
    "alibi_slopes": lambda draw: draw(4, std=0.1, dtype=torch.float32).abs(),
    "sinks": lambda draw: draw(4),
    "check_indices": False,
}

CASES = (
    paged_case("decode", (700, 13, 0, 1), 1, (8, 2), 64, 16),
    paged_case("blocks_of_one", (40, 9), 2, (2, 2), 40, 1),
    paged_case("odd_blocks", (600, 5, 77), 5, (3, 1), 16, 7, value_dim=24),
    paged_case("chunked_prefill", (260, 50), 50, (4, 2), 32, 32),
    paged_case("all_options", (300, 20), 3, (4, 2), 16, 4, **_OPTIONS),
    paged_case("no_batch", (), 1, (2, 2), 8, 4),
)


def probe(call: Call) -> Case:
    dim, value_dim = call.limit("head_dims")
    return paged_case(
        "probe",
        (19, 11, 7),
        2,
        (4, 2 if "gqa" in call.features else 4),
        dim,
        16,
        value_dim=value_dim,
        **{option: _OPTIONS[option] for option in call.options},
    )


def _in_order(cache: Tensor, block_table: Tensor, seq_lens: Tensor) -> Tensor:
    """For sequences of one length."""
    return torch.cat([gathered(cache, blocks, int(seq_lens[0])) for blocks in block_table])


def _contiguous(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor, **_: bool
) -> Callable[[], Tensor]:
    """On the same keys laid out in order: our own decode on a CPU, and else torch's."""
    k, v = (_in_order(cache, block_table, seq_lens) for cache in (k_cache, v_cache))
    if not q.is_cpu:
        return sdpa(q, k, v)
    attention = FlashAttentionCpu().load()
    return lambda: attention(q, k, v)


def _on_a_gpu(batch: int, keys: int, group: str = "gpu") -> GpuBenchmark:
    name = f"{batch},32/8,{keys},128 blocks 16"
    return GpuBenchmark(
        paged_case(name, (keys,) * batch, 1, (32, 8), 128, 16, check_indices=False),
        {"contiguous sdpa": _contiguous},
        group=group,
        elements_read=2 * batch * keys * 8 * 128 if group == "gpu" else None,
    )


BENCHMARKS = (
    *(
        Benchmark(
            paged_case(f"32/8,{keys},128 blocks 16", (keys,), 1, (32, 8), 128, 16),
            {"contiguous": _contiguous},
            group="paged",
            elements_read=2 * keys * 8 * 128,
        )
        for keys in (4096, 32768)
    ),
    _on_a_gpu(1, 4096),
    _on_a_gpu(1, 32768),
    _on_a_gpu(32, 4096),
    _on_a_gpu(1, 16, "gpu-host"),
)
