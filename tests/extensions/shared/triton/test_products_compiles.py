"""The kernels of the products, compiled for real GPUs and never run.

Each format is built with one tile for one target. PRODUCT_BUILDS=all builds them all for all four.
"""

import itertools
import os

import pytest
import torch

from kernel_loader import KernelLoader, QuantizedWeight
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.weight import empty_packed
from tests.extensions.shared.triton.compiled import (
    TARGETS,
    assembly,
    assert_fits,
    has_wide_loads,
    longest_loop,
)

pytestmark = pytest.mark.slow
_ALL = os.environ.get("PRODUCT_BUILDS") == "all"
EVERY_TARGET = ("sm90", "gfx942", "sm86", "sm80")
NARROW, WIDE = 64, 4160
GATE = dict(activation="silu", gated=True)


@pytest.fixture(autouse=True)
def with_sm86(monkeypatch):
    monkeypatch.setitem(TARGETS, "sm86", TARGETS["sm80"]._replace(triton=("cuda", 86, 32)))


def on_targets(calls):
    if _ALL:
        return [(target, *call) for call in calls for target in EVERY_TARGET]
    return [(EVERY_TARGET[(i + i // 4) % 4], *call) for i, call in enumerate(calls)]


def load(op):
    return KernelLoader(strict=True).load(f"{op}_triton")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def weight_of(format, outputs, inputs, dtype=torch.bfloat16):
    if format is None:
        return empty(outputs, inputs, dtype=dtype)
    packed = empty_packed(format, outputs, inputs, "cpu", in_planes=True)
    return QuantizedWeight._of(packed, format, outputs, inputs)


def assert_sound(kernels, target):
    assert kernels
    for kernel in kernels:
        assert_fits(kernel, target)
        assert has_wide_loads(kernel) or kernel.name == "unpack"  # whose threads take 8 bytes
        assert "atom" not in kernel.asm["ttgir"]


# The loops that were timed on an H100, as Triton 3.7 builds them for it: instructions, times
# threads, for each weight. With a few rows, ours have up to four instructions more.
@pytest.mark.parametrize(
    ("format", "rows", "outputs", "weights", "timed"),
    [
        (None, 1, NARROW, 4 * 2048, 327 * 128 / 8192),
        ("q8_0", 1, NARROW, 2 * 2048, 236 * 128 / 4096),
        ("q8_0", 1, WIDE, 4 * 1024, 282 * 64 / 4096),
        ("q4_0", 1, NARROW, 4 * 4096, 399 * 128 / 8192),
        ("q4_0", 1, WIDE, 8 * 1024, 1293 * 32 / 8192),
        (None, 8, NARROW, 16 * 512, (102 + 4) * 128 / 8192),
        ("q8_0", 8, NARROW, 16 * 512, (418 + 4) * 128 / 8192),
        ("q4_0", 8, NARROW, 16 * 1024, (704 + 4) * 128 / 16384),
        ("q4_0", 8, WIDE, 64 * 256, (1289 + 4) * 64 / 16384),
    ],
)
def test_the_inner_loops_are_as_short_as_those_timed(
    format, rows, outputs, weights, timed, compiled_for
):
    kernels, inputs = compiled_for("sm90"), 32768 if outputs == NARROW else 8192
    norm = dict(norm="rms", norm_weight=empty(inputs)) if rows == 1 else {}
    load("fused_linear")(empty(rows, inputs), [weight_of(format, outputs, inputs)], **norm)
    assert_sound(kernels, "sm90")
    loop = longest_loop(kernels[0])
    assert 0 < len(loop) * 32 * kernels[0].metadata.num_warps / weights <= timed
    assert rows > 1 or not any("BAR" in line or "SHFL" in line for line in loop)


_KINDS = [(1, NARROW), (8, WIDE), (1, WIDE), (8, NARROW)]
_CALLS = [
    (format, *kind)
    for place, format in enumerate([*FORMATS, None])
    for kind in (_KINDS if _ALL else [_KINDS[place % 4]])
]


@pytest.mark.parametrize(("target", "format", "rows", "outputs"), on_targets(_CALLS))
def test_each_format_with_tails(target, format, rows, outputs, compiled_for):
    kernels, inputs = compiled_for(target), 4096 + 256
    dtype = torch.float16 if outputs == NARROW else torch.bfloat16
    weights = [weight_of(format, outputs, inputs, dtype)] * 2
    norm = dict(norm="rms", norm_weight=empty(inputs, dtype=dtype))
    load("fused_linear")(empty(rows, inputs, dtype=dtype), weights, **norm, **GATE)
    assert_sound(kernels, target)
    assert rows == 1 or any(word in assembly(kernels[-1]) for word in ("mma.sync", "v_mfma"))


@pytest.mark.oldest_triton  # which has no linker for AMD
@pytest.mark.parametrize(("target", "rows"), [("sm90", 1), ("sm86", 8)])
def test_three_weights_of_two_formats(target, rows, compiled_for):
    kernels = compiled_for(target)
    for outputs in (64, 16, 1):  # new sizes compile nothing new
        weights = [weight_of(format, outputs, 2048) for format in ("q4_k", "q4_k", "q6_k")]
        x = empty(rows if outputs > 1 or rows == 1 else 16, 2048)
        load("fused_linear")(x, weights, [empty(outputs), None, empty(outputs)])
    assert len({kernel.hash for kernel in kernels}) == 1
    assert_sound(kernels[:1], target)


@pytest.mark.parametrize(
    ("target", "format"), on_targets([(f,) for f in (FORMATS if _ALL else ("q8_0", "q5_k"))])
)
def test_unpacking_and_float32(target, format, compiled_for):
    kernels, weight = compiled_for(target), weight_of(format, 32, 768)
    load("fused_linear")(empty(17, 768), [weight] * 2, norm="layer", **GATE)
    load("quantized_linear")(empty(3, 768, dtype=torch.float32), weight)
    load("quantized_embedding")(torch.tensor([1]), weight)
    assert {kernel.name for kernel in kernels} == {"normalize", "unpack", "finish", "multiply"}
    assert_sound(kernels, target)
    assert "tt.assert" in kernels[-1].asm["ttgir"]


_GROUPED = [("q4_0", 4), (None, 32), ("mxfp4", 400)]
_GROUPED = [*itertools.product(["q8_0", "q5_k", "mxfp4", None], (4, 32, 400))] if _ALL else _GROUPED


@pytest.mark.parametrize(("target", "format", "rows"), on_targets(_GROUPED))
def test_experts(target, format, rows, compiled_for):
    kernels, weight = compiled_for(target), weight_of(format, 8 * 64, 1280)
    weight = weight if format else weight.unflatten(0, (8, 64))
    offsets = torch.zeros(9, dtype=torch.int64)
    load("grouped_linear")(empty(rows, 1280), weight, offsets, empty(8, 64), **GATE)
    assert_sound(kernels, target)
    assert "tt.assert" in kernels[0].asm["ttgir"]
