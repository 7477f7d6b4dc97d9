"""The independent formulas, sample calls and benchmarks of `moe_dispatch` and `moe_combine`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.checking.case import (
    Arguments,
    Benchmark,
    Case,
    Draw,
    GpuBenchmark,
)
from kernel_loader.extensions.core.checking.rivals import Function, eager_and_compiled
from kernel_loader.extensions.ops.experts import MOE_COMBINE, MOE_DISPATCH

GRAD = ("rows", "weights")


def textbook_dispatch(
    x: Tensor, expert_ids: Tensor, num_experts: int, capacity: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    positions = torch.full(expert_ids.shape, -1, device=x.device)
    tokens: list[int] = []
    offsets = [0]
    for expert in range(num_experts):
        for token, choice in (expert_ids == expert).nonzero().tolist()[:capacity]:
            positions[token, choice] = len(tokens)
            tokens.append(token)
        offsets.append(len(tokens))
    return x[positions.new_tensor(tokens)], positions.new_tensor(offsets), positions


def routing(
    name: str, tokens: int, width: int, choices: int, experts: int, capacity: int | None = None
) -> Case:
    def make(draw: Draw) -> Arguments:
        ids = draw.integers(0, experts, tokens, choices)
        return dict(x=draw(tokens, width), expert_ids=ids, num_experts=experts, capacity=capacity)

    return Case(name, make, ("x",))


def _strided_routing(draw: Draw) -> Arguments:
    ids = draw.integers(0, 3, 2, 7).int().t()
    return dict(x=draw(19, 7).t(), expert_ids=ids, num_experts=3)


def textbook_combine(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    tokens, choices = (positions >= 0).nonzero().unbind(1)
    terms = rows[positions[tokens, choices]] * weights[tokens, choices, None]
    return terms.new_zeros(len(positions), rows.shape[1]).index_add(0, tokens, terms).to(rows.dtype)


def mixing(name: str, tokens: int, width: int, choices: int, rows: int) -> Case:
    """Random positions: some are dropped, some share a row, and some rows go unused."""

    def make(draw: Draw) -> Arguments:
        positions = draw.integers(-1, rows, tokens, choices)
        return dict(rows=draw(rows, width), positions=positions, weights=draw(tokens, choices))

    return Case(name, make, GRAD)


def _strided_mixing(draw: Draw) -> Arguments:
    positions, weights = draw.integers(-1, 9, 2, 7).int().t(), draw(7, 1, dtype=torch.float32)
    return dict(rows=draw(19, 9).t(), positions=positions, weights=weights.expand(7, 2))


def _unused_nan(draw: Draw) -> Arguments:
    rows, weights = draw(3, 20), draw(2, 2)
    rows[0] = weights[1, 0] = torch.nan
    positions = torch.tensor([[1, 2], [-1, 1]], device=draw.device)
    return dict(rows=rows, positions=positions, weights=weights)


class Layer(NamedTuple):
    tokens: int
    width: int
    choices: int
    experts: int

    def chosen_experts(self, draw: Draw) -> Tensor:
        return draw(self.tokens, self.experts).topk(self.choices).indices


_CPU_LAYER, _GPU_LAYER = Layer(4096, 2048, 2, 8), Layer(16384, 2048, 8, 128)


def _benchmarks(
    op: str,
    make: Callable[[Layer, Draw], Arguments],
    grad: tuple[str, ...],
    formula: Function,
    rows_in_backward: int,
) -> list[Benchmark]:
    """Each pass moves the tokens once. Forward moves the rows once, too."""

    def case_of(layer: Layer, *dtypes: str) -> Case:
        name = f"{layer.tokens}x{layer.width}_top{layer.choices}"
        return Case(name, functools.partial(make, layer), grad, dtypes)

    rivals, case = eager_and_compiled(formula), case_of(_CPU_LAYER, "float32", "bfloat16")
    large, tokens = case_of(_GPU_LAYER, "bfloat16"), _GPU_LAYER.tokens * _GPU_LAYER.width
    forward = tokens * (1 + _GPU_LAYER.choices) / 2
    both = forward + tokens * (1 + rows_in_backward * _GPU_LAYER.choices) / 2
    return [
        Benchmark(case, rivals, op),
        Benchmark(replace(case, name=f"{case}_backward"), rivals, op, backward=True),
        GpuBenchmark(large, rivals, "gpu", elements_copied=forward),
        GpuBenchmark(large, rivals, "gpu-backward", backward=True, elements_copied=both),
        GpuBenchmark(case_of(_GPU_LAYER._replace(tokens=1), "bfloat16"), rivals, "gpu-host"),
    ]


def _layer_to_dispatch(layer: Layer, draw: Draw) -> Arguments:
    x = draw(layer.tokens, layer.width)
    return dict(x=x, expert_ids=layer.chosen_experts(draw), num_experts=layer.experts)


def _torch_dispatch(
    x: Tensor, expert_ids: Tensor, num_experts: int
) -> tuple[Tensor, Tensor, Tensor]:
    experts, slots = expert_ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(num_experts + 1, device=x.device))
    positions = slots.argsort().view_as(expert_ids)
    return x.index_select(0, slots // expert_ids.shape[1]), offsets, positions


def _layer_to_combine(layer: Layer, draw: Draw) -> Arguments:
    experts = layer.chosen_experts(draw)
    positions = experts.flatten().argsort(stable=True).argsort().view_as(experts)
    rows = draw(experts.numel(), layer.width)
    return dict(rows=rows, positions=positions, weights=draw(*experts.shape).softmax(-1))


def _torch_combine(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    chosen: Tensor = rows.index_select(0, positions.flatten()).unflatten(0, positions.shape)
    return (chosen * weights[..., None]).sum(1)


MOE_DISPATCH.samples(
    (
        routing("top_2", 13, 37, 2, 4),
        routing("capacity", 11, 16, 5, 6, capacity=7),
        routing("idle_experts", 2, 5, 1, 9),
        routing("all_dropped", 3, 5, 2, 2, capacity=0),
        routing("no_tokens", 0, 5, 2, 3),
        Case("strided", _strided_routing, ("x",)),
    ),
    formula=textbook_dispatch,
    probe=lambda call: routing("probe", 6, 8, 2, 3, 3 if "capacity" in call.options else None),
    benchmarks=_benchmarks("moe_dispatch", _layer_to_dispatch, ("x",), _torch_dispatch, 1),
)
MOE_COMBINE.samples(
    (
        mixing("top_2", 13, 37, 2, 26),
        mixing("top_7", 9, 16, 7, 6),
        mixing("all_dropped", 3, 5, 2, 0),
        mixing("no_tokens", 0, 5, 2, 3),
        Case("strided", _strided_mixing, GRAD),
        Case("unused_nan", _unused_nan, GRAD, extreme=True),
    ),
    formula=textbook_combine,
    probe=lambda call: mixing("probe", 6, 8, 2, 5),
    benchmarks=_benchmarks("moe_combine", _layer_to_combine, GRAD, _torch_combine, 2),
)
