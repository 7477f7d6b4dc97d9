"""The formula, sample calls and benchmarks of `latent_attention`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Arguments, Benchmark, Case, Draw
from kernel_loader.extensions.ops.attention.samples import textbook as attention
from kernel_loader.extensions.shared.blocks.samples import random_weight

Head = tuple[int, int, int, int]  # the rank; a key's own size, that of the rope, and a value's
_DEEPSEEK, _ODD, _BLOCKS = (512, 128, 64, 128), (21, 7, 6, 9), (64, 12, 8, 10)


def _expanded(q: Tensor, latent: Tensor, rope: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    heads, own = q.shape[2], q.shape[3] - rope.shape[2]
    both = (latent @ matrix.T).unflatten(2, (heads, len(matrix) // heads))
    shared = rope[:, :, None].expand(-1, -1, heads, -1)
    return torch.cat([both[..., :own], shared], 3), both[..., own:]


def _matrix(weight: Any, like: Tensor) -> Tensor:
    matrix: Tensor = weight if type(weight) is Tensor else weight.dequantize()
    return matrix.to(like)


def textbook(
    q: Tensor,
    latent: Tensor,
    rope: Tensor,
    weight: Any,
    cu_seqlens: Tensor | None = None,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    """Expands each sequence's keys and values."""
    k, v = _expanded(q, latent, rope, _matrix(weight, q))
    if cu_seqlens is None:
        return attention.textbook(q, k, v, attn_mask=attn_mask, **options)
    rows: list[Any] = []
    for n, length in enumerate(cu_seqlens.diff().tolist()):
        mask = None if attn_mask is None else attn_mask[n, None, ..., :length]
        own = q[n, None], k[n, None, :length], v[n, None, :length]
        rows.append(attention.textbook(*own, attn_mask=mask, **options))
    return torch.cat(rows)


def latent_case(
    name: str,
    shape: tuple[int, int, int, int],
    head: Head,
    format: str | None = None,
    lengths: Sequence[int] | None = None,
    mask: str | None = None,
    sinks: bool = False,
    **options: Any,
) -> Case:
    """`shape` is (B, Sq, Sk, H). What lies past a sequence's length is NaN."""
    (batch, queries, keys, heads), (rank, own, shared, value_dim) = shape, head

    def make(draw: Draw) -> Arguments:
        rows, cache = heads * (own + value_dim), draw(batch, keys, rank + shared)
        given = {"q": draw(batch, heads, queries, own + shared).transpose(1, 2), **options}
        given["latent"], given["rope"] = cache.split([rank, shared], 2)
        if format:
            given["weight"] = random_weight(draw, format, rows, rank)
        else:
            given["weight"] = draw(rows, rank, std=rank**-0.5)
        if lengths is not None:
            totals = [0, *itertools.accumulate(lengths)]
            given["cu_seqlens"] = torch.tensor(totals, dtype=torch.int32, device=draw.device)
            for row, length in zip(cache, lengths, strict=True):
                row[length:] = torch.nan
        if mask:
            is_bool = mask == "bool"
            given["attn_mask"] = (
                draw.bools(batch, 1, 1, keys) if is_bool else draw(heads, queries, keys)
            )
        return given | ({"sinks": draw(heads)} if sinks else {})

    return Case(name, make)


CASES = (
    latent_case("one_query", (1, 1, 230, 16), (64, 32, 16, 32)),
    latent_case("odd_sizes", (2, 3, 53, 7), _ODD, causal=True, scale=0.4),
    latent_case("many_tokens", (7, 5, 9, 17), _ODD, mask="float"),
    latent_case("lengths", (3, 2, 120, 3), _ODD, lengths=(120, 1, 49), mask="bool", causal=True),
    latent_case("window", (1, 4, 150, 2), _ODD, window=(100, 1), sinks=True),
    latent_case("no_rope", (1, 1, 5, 2), (8, 4, 0, 4)),
    latent_case("no_keys", (1, 1, 0, 2), _ODD),
    latent_case("no_queries", (1, 0, 3, 2), _ODD),
    latent_case("q8_0", (2, 2, 20, 5), _BLOCKS, "q8_0", causal=True),
    latent_case("q4_k", (1, 1, 20, 2), (256, 32, 8, 32), "q4_k"),
)


def probe(call: Call) -> Case:
    given = call.options
    options: dict[str, Any] = {"scale": 0.3, "causal": True, "window": (20, 1), "sinks": True}
    return latent_case(
        "probe",
        (2, 2, 37, 3),
        _BLOCKS,
        "q8_0" if "quantized" in call.features else None,
        (37, 25) if "cu_seqlens" in given else None,
        "bool" if "attn_mask" in given else None,
        **{name: value for name, value in options.items() if name in given},
    )


def _expanding(q: Tensor, latent: Tensor, rope: Tensor, weight: Any) -> Callable[[], Tensor]:
    matrix = _matrix(weight, q)

    def attend() -> Tensor:
        k, v = (x.transpose(1, 2) for x in _expanded(q, latent, rope, matrix))
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v).transpose(1, 2)

    return attend


BENCHMARKS = tuple(
    Benchmark(
        latent_case(
            f"{heads} heads, {keys} keys, {format or 'floats'}",
            (1, 1, keys, heads),
            _DEEPSEEK,
            format,
        ),
        {"expanding": _expanding},
        group="latent_attention",
        flops=2 * heads * keys * (2 * 512 + 64),
    )
    for heads, keys, format in ((16, 64, None), (16, 2048, "q8_0"), (128, 512, None))
)
