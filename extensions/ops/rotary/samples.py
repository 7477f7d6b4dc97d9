"""The independent formula, sample calls and benchmarks of `rotary_embedding`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Arguments, Case, Draw
from kernel_loader.extensions.core.checking.row_samples import (
    GPU_WIDTH,
    SIDE,
    SQUARE,
    Layout,
    benchmarks,
    gpu_benchmarks,
    not_finite,
)
from kernel_loader.extensions.ops.rotary import ROTARY_EMBEDDING

_ALL = ("x", "cos", "sin")


def textbook(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    half = cos.shape[-1]
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    cos, sin = cos[..., None, :], sin[..., None, :]
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out


def rotary_case(
    name: str,
    x: Layout | tuple[int, int, int, int],
    table: tuple[int, ...],
    interleaved: bool = False,
    table_dtype: torch.dtype | None = None,
    grad: Sequence[str] = ("x",),
    extreme: bool = False,
) -> Case:
    def make(draw: Draw) -> Arguments:
        angles, dtype = draw(*table, std=3, dtype=torch.float32), table_dtype or draw.dtype
        return {
            "x": x(draw) if callable(x) else draw(*x),
            "cos": angles.cos().to(dtype),
            "sin": angles.sin().to(dtype),
            "interleaved": interleaved,
        }

    return Case(name, make, grad, extreme=extreme)


def _heads_first(draw: Draw) -> Tensor:
    return draw(2, 3, 5, 90)[..., 1:65].transpose(1, 2)


_CASES = (
    rotary_case("halves", (2, 7, 3, 64), (7, 32)),
    rotary_case("interleaved", (2, 7, 3, 64), (7, 32), interleaved=True),
    rotary_case("partial", (2, 5, 2, 81), (2, 5, 37)),
    rotary_case("partial_interleaved", (2, 5, 2, 81), (1, 5, 37), interleaved=True),
    rotary_case("one_pair", (1, 1, 1, 2), (1, 1)),
    rotary_case("many_tokens", (3, 70, 4, 48), (3, 70, 24)),
    rotary_case("heads_first", _heads_first, (5, 32)),
    rotary_case("transposed", lambda draw: draw(1, 4, 16, 3).mT, (4, 8)),
    rotary_case("float32_tables", (2, 5, 2, 80), (5, 40), table_dtype=torch.float32),
    rotary_case("learned_tables", (2, 5, 2, 20), (5, 8), grad=_ALL),
    rotary_case("learned_interleaved", (2, 5, 2, 20), (2, 5, 10), True, torch.float32, _ALL),
    rotary_case("no_tokens", (2, 0, 2, 8), (0, 4)),
    rotary_case("nothing_turns", (1, 2, 2, 8), (2, 0)),
    rotary_case("not_finite", lambda d: not_finite(d).view(1, 2, 2, 37), (2, 17), extreme=True),
)


def probe(call: Call) -> Case:
    has, dim = call.features, max(call.limit("head_dims"), default=0) or 16
    half = max(dim // 4, min(1, (dim - 1) // 2)) if "partial" in has else dim // 2
    other = torch.bfloat16 if call.dtype == "float32" else torch.float32
    return rotary_case(
        "probe",
        (2, 5, 3, dim),
        (2, 5, half) if "batched_tables" in has else (5, half),
        "interleaved" in has,
        other if "mixed_dtypes" in has else None,
        _ALL if "table_grad" in has else ("x",),
    )


def _torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def _gpu_case(name: str, rows: int) -> Case:
    length = min(rows, 4096)
    return rotary_case(name, (rows // length, length, GPU_WIDTH // 128, 128), (length, 64))


def _liger(functions: Any, x: Tensor, cos: Tensor, sin: Tensor, **_: bool) -> Callable[[], Tensor]:
    """It turns q and k in place, with heads first. So it gets a copy, and a k of one head."""
    q, k = x.clone().transpose(1, 2), torch.zeros_like(x[:, :, :1]).transpose(1, 2)
    cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    return lambda: functions.liger_rope(q, k, cos, sin)[0].transpose(1, 2)


_TIMED = rotary_case(SQUARE, (1, SIDE, SIDE // 128, 128), (SIDE, 64))
ROTARY_EMBEDDING.samples(
    _CASES,
    formula=textbook,
    probe=probe,
    benchmarks=[
        *benchmarks("rotary_embedding", _TIMED, _torch),
        *gpu_benchmarks(_gpu_case, _torch, _liger, moved=(2, 2)),
    ],
)
