"""Sample calls and benchmarks of `causal_conv1d`, `gated_delta_rule` and `selective_scan`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import (
    Arguments,
    Benchmark,
    Case,
    Draw,
)
from kernel_loader.extensions.ops.recurrent import (
    CAUSAL_CONV1D,
    GATED_DELTA_RULE,
    MOST_STEP_TOKENS,
    SELECTIVE_SCAN,
    formulas,
)

Tokens = tuple[int, int] | list[int]  # B and S, or the lengths of packed sequences
Layout = Callable[[Tensor], Tensor]

_FLOAT32 = ("float32",)
_CONV_GRAD = ("x", "weight", "bias")
_DELTA_GRAD = ("q", "k", "v", "g", "beta", "A_log", "dt_bias")
_SCAN_GRAD = ("x", "dt", "A", "B", "C", "D", "dt_bias")


def _as_drawn(x: Tensor) -> Tensor:
    return x


def _transposed(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT


def _sliced(x: Tensor) -> Tensor:
    return F.pad(x, (1, 2))[..., 1:-2]


def _sequences(draw: Draw, tokens: Tokens) -> tuple[tuple[int, int], int, Arguments]:
    """B and S, N, and the argument that packs them."""
    if isinstance(tokens, tuple):
        return tokens, tokens[0], {}
    bounds = torch.tensor([0, *itertools.accumulate(tokens)], dtype=torch.int32, device=draw.device)
    return (1, sum(tokens)), len(tokens), {"cu_seqlens": bounds}


def conv_case(
    name: str,
    tokens: Tokens,
    channels: int,
    width: int = 4,
    kept: int | None = None,
    plain: bool = False,
    layout: Layout = _as_drawn,
    **settings: Any,
) -> Case:
    """`kept` is the length of the state. A `plain` call has no bias and no activation."""

    def make(draw: Draw) -> Arguments:
        rows, count, given = _sequences(draw, tokens)
        if kept is not None:
            given["state"] = layout(draw(count, channels, kept))
        if not plain:
            given |= {"bias": draw(channels), "activation": "silu"}
        weight = layout(draw(channels, width, std=0.5))
        return {"x": layout(draw(*rows, channels)), "weight": weight, **given}

    return Case(name, make, **settings)


def delta_case(
    name: str,
    tokens: Tokens,
    heads: tuple[int, int, int, int],
    state: bool = True,
    plain: bool = False,
    layout: Layout = _as_drawn,
    spread: float = 1.0,
    **settings: Any,
) -> Case:
    """`heads` is G, H, K and V. A `plain` call has its gates and keys ready."""
    groups, count, keys, values = heads

    def make(draw: Draw) -> Arguments:
        rows, sequences, given = _sequences(draw, tokens)
        q, k = (draw(*rows, groups, keys, std=keys**-0.5) for _ in "qk")
        g, beta = draw(*rows, count, std=spread), draw(*rows, count, std=spread)
        if state:
            given["state"] = layout(draw(sequences, count, keys, values, dtype=torch.float32))
        if plain:
            g, beta, given["scale"] = -0.1 * g.float().abs(), 0.5 * beta.sigmoid(), 0.7
        else:
            given |= {"A_log": draw(count) - 2, "dt_bias": draw(count)}
            given |= {"qk_l2norm": True, "beta_sigmoid": True}
        tensors = {"q": q, "k": k, "v": draw(*rows, count, values), "g": g, "beta": beta}
        return {name: layout(x) for name, x in tensors.items()} | given

    return Case(name, make, **settings)


def scan_case(
    name: str,
    tokens: Tokens,
    heads: tuple[int, int, int, int],
    state: bool = True,
    plain: bool = False,
    layout: Layout = _as_drawn,
    spread: float = 1.0,
    **settings: Any,
) -> Case:
    groups, count, keys, values = heads

    def make(draw: Draw) -> Arguments:
        rows, sequences, given = _sequences(draw, tokens)
        B, C = (draw(*rows, groups, keys, std=keys**-0.25) for _ in "BC")
        dt, A = draw(*rows, count, std=spread), draw(count, dtype=torch.float32) - 2
        if state:
            given["state"] = layout(draw(sequences, count, values, keys, dtype=torch.float32))
        if plain:
            dt, A = dt.abs(), -A.exp()
        else:
            given |= {"D": draw(count), "dt_bias": draw(count), "dt_softplus": True}
            given |= {"dt_min": 0.125, "dt_max": 2.0 * spread, "A_is_log": True}
        tensors = {"x": draw(*rows, count, values), "dt": dt, "B": B, "C": C}
        return {name: layout(x) for name, x in tensors.items()} | {"A": A} | given

    return Case(name, make, **settings)


def _recurrence_cases(case: Callable[..., Case], grad: Sequence[str]) -> list[Case]:
    narrow = functools.partial(case, dtypes=_FLOAT32)
    return [
        case("step", (2, 1), (2, 4, 32, 48)),
        case("prompt", (1, 70), (1, 2, 16, 32), state=False, grad=grad),
        narrow("odd_steps", (1, 2), (1, 3, 21, 19), plain=True, layout=_sliced),
        narrow("odd_prompt_on_a_state", (2, 19), (2, 2, 21, 37), plain=True, layout=_sliced),
        narrow("packed", [17, 0, 1, 8], (1, 3, 16, 16), grad=grad),
        narrow("transposed", (1, 2), (2, 2, 17, 20), layout=_transposed),
        narrow("many_heads", (1, 7), (1, 11, 64, 32)),
        narrow("strong_gates", (1, 20), (1, 2, 8, 8), spread=100.0, extreme=True),
        narrow("no_tokens", (2, 0), (1, 2, 4, 4)),
    ]


def _tokens_like(call: Call) -> Tokens:
    if "packed" in call.features:
        return [3, 70, 1]
    return (2, 2 * MOST_STEP_TOKENS + 6 if "prompt" in call.features else 2)


def _conv_probe(call: Call) -> Case:
    width, kept, *_ = *(call.limit("widths") or (4, 4)), None
    plain = not {"bias", "activation"} & {*call.options}
    return conv_case("probe", _tokens_like(call), 64, width, kept, plain, grad=_CONV_GRAD)


def _recurrence_probe(case: Callable[..., Case], grad: Sequence[str], call: Call) -> Case:
    heads = (2, 4, max(call.limit("head_dims"), default=0) or 16, 32)
    has_state = "state" in call.options or "prompt" not in call.features
    plain = not {"A_log", "dt_softplus"} & {*call.options}
    return case("probe", _tokens_like(call), heads, has_state, plain, grad=grad)


def _benchmarks(case: Callable[..., Case], *sizes: Any) -> list[Benchmark]:
    rows: dict[str, Tokens] = {
        "step": (1, 1),
        "step of 8 sequences": (8, 1),
        "prompt of 256": (1, 256),
        "16 packed sequences": [*range(8, 136, 8)],
    }
    return [Benchmark(case(name, tokens, *sizes)) for name, tokens in rows.items()]


CAUSAL_CONV1D.samples(
    [
        conv_case("step", (2, 1), 83, kept=4),
        conv_case("prompt", (2, 9), 70, grad=_CONV_GRAD),
        conv_case("shortest_state", (1, 2), 37, 3, 2, True, _sliced),
        conv_case("packed", [5, 0, 1, 2], 19, kept=4, grad=_CONV_GRAD, dtypes=_FLOAT32),
        conv_case("channels_first", (2, 6), 21, 5, 7, layout=_transposed, dtypes=_FLOAT32),
        conv_case("one_tap", (1, 3), 5, 1, 0, dtypes=_FLOAT32),
        conv_case("many_channels", (1, 14), 1100, kept=4, dtypes=_FLOAT32),
        conv_case("no_tokens", (2, 0), 8, kept=4, dtypes=_FLOAT32),
    ],
    formula=formulas.causal_conv1d,
    probe=_conv_probe,
    benchmarks=_benchmarks(conv_case, 6144, 4, 4),
)
GATED_DELTA_RULE.samples(
    _recurrence_cases(delta_case, _DELTA_GRAD),
    formula=formulas.gated_delta_rule,
    probe=functools.partial(_recurrence_probe, delta_case, _DELTA_GRAD),
    benchmarks=_benchmarks(delta_case, (16, 16, 128, 128)),
)
SELECTIVE_SCAN.samples(
    _recurrence_cases(scan_case, _SCAN_GRAD),
    formula=formulas.selective_scan,
    probe=functools.partial(_recurrence_probe, scan_case, _SCAN_GRAD),
    benchmarks=_benchmarks(scan_case, (1, 48, 128, 64)),
)
