"""Rows of `kernel-loader bench --device cuda` for `flash_attention`. A name is B, H/Hkv, S, D."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kernel_loader.extensions.core.checking.case import Case, GpuBenchmark
from kernel_loader.extensions.ops.attention.samples.benchmarks import (
    Shape,
    forward_flops,
    row_case,
)
from kernel_loader.extensions.ops.attention.samples.cases import (
    as_packed,
    lengths_info,
    padding_mask,
)
from kernel_loader.extensions.ops.attention.samples.gpu_rivals import cudnn, flash, flex
from kernel_loader.extensions.ops.attention.samples.rivals import sdpa

Rivals = Mapping[str, Callable[..., Any]]

_ALL: Rivals = {"sdpa": sdpa, "cudnn": cudnn, "flash": flash}
_FLASH_AND_FLEX: Rivals = {"flash": flash, "flex": flex}
_LLAMA: Shape = (4, (32, 8), 4096, 128)
_PADDED_LENGTHS = [512 - 8 * row for row in range(32)]
_PACKED_LENGTHS = [128 * (1 + row) for row in range(16)]


def _case(shape: Shape, label: str = "", dtype: str = "bfloat16", **options: Any) -> Case:
    return dataclasses.replace(row_case(shape, label, **options), dtypes=(dtype,))


def _both_ways(
    shape: Shape,
    rivals: Rivals,
    label: str = "",
    share: float = 1.0,
    variants: Mapping[str, Case] | None = None,
    **options: Any,
) -> Iterator[GpuBenchmark]:
    case = _case(shape, label, **options)
    flops = forward_flops(shape, options.get("causal", False), share)
    yield GpuBenchmark(case, rivals, "gpu", flops=flops, variants=variants or {})
    yield GpuBenchmark(case, rivals, "gpu-backward", True, 3.5 * flops, variants=variants or {})


def _decode(batch: int, keys: int) -> GpuBenchmark:
    case = _case((batch, (32, 8), keys, 128), "decode", queries=1)
    return GpuBenchmark(case, _ALL, "gpu", elements_read=2 * batch * keys * 8 * 128)


GPU_BENCHMARKS = (
    *_both_ways(_LLAMA, _ALL, causal=True),
    *_both_ways((8, (16, 16), 1024, 64), _ALL),
    *_both_ways((4, (8, 4), 2048, 256), _ALL, causal=True),
    *_both_ways(
        *((32, (12, 12), 512, 64), {"sdpa": sdpa}, "padded", sum(_PADDED_LENGTHS) / (32 * 512)),
        attn_mask=padding_mask(512, *_PADDED_LENGTHS),
    ),
    *_both_ways((4, (12, 12), 1024, 64), {"sdpa": sdpa}, dtype="float32", causal=True),
    GpuBenchmark(
        _case((1, (32, 8), 8192, 128), "512 new queries", queries=512, causal=True),
        {"flash": flash},
        "gpu",
        flops=4.0 * 32 * 128 * 512 * (8192 - 255.5),
    ),
    *_both_ways(
        *((2, (32, 8), 8192, 128), _FLASH_AND_FLEX, "window 1024", 1 - (7 / 8) ** 2),
        causal=True,
        window=(1023, 0),
    ),
    *_both_ways(_LLAMA, {"flex": flex}, "softcap", causal=True, softcap=50.0),
    *_both_ways(
        *(_LLAMA, {"flex": flex}, "sinks"),
        variants={"no sinks": _case(_LLAMA, causal=True)},
        causal=True,
        sinks=lambda draw: draw(32),
    ),
    *_both_ways(
        *((1, (32, 8), sum(_PACKED_LENGTHS), 128), _FLASH_AND_FLEX, "16 packed"),
        sum(n * n for n in _PACKED_LENGTHS) / sum(_PACKED_LENGTHS) ** 2,
        causal=True,
        edit=as_packed,
        seq_len_info_q=lengths_info(*_PACKED_LENGTHS),
    ),
    _decode(1, 4096),
    _decode(1, 32768),
    _decode(32, 4096),
    GpuBenchmark(_case((1, (32, 8), 16, 128), "tiny", queries=1), _ALL, "gpu-host"),
    GpuBenchmark(
        _case((1, (32, 8), 8192, 128), "new key length", queries=1),
        {"sdpa": sdpa, "flash": flash},
        "gpu-host",
        growing={"k": 1, "v": 1},
    ),
)
