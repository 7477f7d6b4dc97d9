"""The benchmark rows that both ops share: a layer of 8 experts, of which each token picks 2."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from kernel_loader.extensions.case import Arguments, Benchmark, Case, Draw
from kernel_loader.extensions.rivals import Function, eager_and_compiled

TOKENS, WIDTH, CHOICES, EXPERTS = 4096, 2048, 2, 8


def chosen_experts(draw: Draw) -> Tensor:
    return draw(TOKENS, EXPERTS).topk(CHOICES).indices


def benchmarks(
    op: str, make: Callable[[Draw], Arguments], grad: tuple[str, ...], formula: Function
) -> tuple[Benchmark, Benchmark]:
    case = Case(f"{TOKENS}x{WIDTH}_top{CHOICES}", make, grad, ("float32", "bfloat16"))
    forward = Benchmark(case, eager_and_compiled(formula), op)
    return forward, replace(forward, case=replace(case, name=f"{case}_backward"), backward=True)
