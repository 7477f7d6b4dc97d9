"""The benchmark rows of `lamb_step`. torch has no LAMB, so the rival is our plain-torch one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.lamb_step.cases import STATES
from kernel_loader.extensions.lamb_step.reference import lamb_step
from kernel_loader.extensions.optimizer_step.samples import model_case


def _eager(params: list[Tensor], grads: list[Tensor], **case: Any) -> Callable[[], None]:
    weights, moments = [param.clone() for param in params], [case.pop(role) for role in STATES]
    return lambda: lamb_step(weights, grads, *moments, **case)


_CASE = model_case("LAMB, 30 M parameters", STATES, step=10, lr=1e-3, betas=(0.9, 0.999), eps=1e-6)

BENCHMARKS = (Benchmark(_CASE, {"eager": _eager}, group="lamb_step"),)
