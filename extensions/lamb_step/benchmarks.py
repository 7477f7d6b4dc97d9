"""The benchmark rows of `lamb_step`. torch has no LAMB, so the rival is our plain-torch one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernel_loader.extensions.case import Benchmark
from kernel_loader.extensions.lamb_step.cases import STATES
from kernel_loader.extensions.lamb_step.reference import lamb_step
from kernel_loader.extensions.optimizer_step.samples import model_case


def _eager(params: list[Tensor], grads: list[Tensor], **case: Any) -> Callable[[], None]:
    moments = [case.pop(role) for role in STATES]
    return lambda: lamb_step(params, grads, *moments, **case)


_CASE = model_case("lamb_30M", STATES, step=1, lr=1e-3, betas=(0.9, 0.999), eps=1e-6)

BENCHMARKS = (Benchmark(_CASE, {"eager": _eager}, group="lamb_step"),)
