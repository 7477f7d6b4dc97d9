"""Rows of `kernel-loader bench` for `flash_attention`. A row's name is B, H/Hkv, S, D."""

from typing import Any

from kernel_loader.extensions.core.checking.case import Benchmark, Case
from kernel_loader.extensions.ops.attention.samples.cases import (
    as_packed,
    attention_case,
    lengths_info,
    padding_mask,
)
from kernel_loader.extensions.ops.attention.samples.rivals import sdpa, sdpa_folded, sdpa_padded

Shape = tuple[int, tuple[int, int], int, int]


def row_case(shape: Shape, label: str = "", queries: int | None = None, **options: Any) -> Case:
    batch, heads, length, dim = shape
    grouping = heads[0] if heads[0] == heads[1] else f"{heads[0]}/{heads[1]}"
    words = [f"{batch},{grouping},{length},{dim}", "causal" if options.get("causal") else "", label]
    name = " ".join(filter(None, words))
    return attention_case(name, batch, queries or length, length, heads, dim, **options)


def forward_flops(shape: Shape, causal: bool = False, share: float = 1.0) -> float:
    """Of the forward pass, counting only the scores that are attended."""
    batch, heads, length, dim = shape
    return 4.0 * batch * heads[0] * length * length * dim * share * (0.5 if causal else 1)


def _forward(shape: Shape, causal: bool = False, group: str = "forward") -> Benchmark:
    return Benchmark(
        row_case(shape, causal=causal), {"sdpa": sdpa}, group, flops=forward_flops(shape, causal)
    )


def _training(shape: Shape, causal: bool, dropout_p: float) -> Benchmark:
    return Benchmark(
        row_case(shape, causal=causal, dropout_p=dropout_p),
        {"sdpa": sdpa},
        "dropout" if dropout_p else "training",
        backward=True,
        flops=3.5 * forward_flops(shape, causal),  # two products forward, five backward
        variants={"no dropout": row_case(shape, causal=causal)} if dropout_p else {},
    )


def _decode(keys: int) -> Benchmark:
    return Benchmark(
        row_case((1, (32, 8), keys, 128), queries=1),
        {"sdpa": sdpa, "folded": sdpa_folded},
        "decode",
        elements_read=2 * keys * 8 * 128,
    )


_BERT: Shape = (4, (12, 12), 512, 64)
_GPT: Shape = (1, (12, 12), 1024, 64)
_LONG: Shape = (1, (4, 4), 8192, 64)
_PADDED_LENGTHS = (512, 448, 384, 320)
_PACKED_LENGTHS = (512, 288, 160, 64)  # half of the 4 by 512 batch

BENCHMARKS = (
    _forward((32, (12, 12), 128, 32)),
    _forward((8, (12, 12), 197, 64)),
    _forward(_BERT),
    Benchmark(
        row_case(_BERT, "padded", attn_mask=padding_mask(512, *_PADDED_LENGTHS)),
        {"sdpa": sdpa},
        flops=forward_flops(_BERT, share=sum(_PADDED_LENGTHS) / 2048),
    ),
    _forward((1, (6, 6), 1500, 64)),
    _forward((1, (8, 8), 4096, 40)),
    _forward(_GPT, causal=True),
    _forward((1, (8, 2), 2048, 128), causal=True),
    *(_forward((4096 // length, (12, 12), length, 64), group="short") for length in (64, 128, 256)),
    *(_training(shape, shape is _GPT, p) for p in (0.0, 0.1) for shape in (_GPT, _BERT)),
    Benchmark(
        row_case(_LONG, "window 512", window=(511, 0)),
        {"sdpa": sdpa},
        "window",
        flops=forward_flops(_LONG, share=512 * (8192 - 255.5) / 8192**2),
    ),
    Benchmark(
        row_case(
            (1, (12, 12), 1024, 64),
            "packed",
            edit=as_packed,
            seq_len_info_q=lengths_info(*_PACKED_LENGTHS),
        ),
        {"sdpa": sdpa_padded},
        "packed",
        flops=forward_flops(_BERT, share=sum(n * n for n in _PACKED_LENGTHS) / (4 * 512**2)),
        variants={"full batch": row_case(_BERT)},
    ),
    _decode(4096),
    _decode(32768),
)
