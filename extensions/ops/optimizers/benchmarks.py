"""The optimizers' rows of `kernel-loader bench`, and their rivals."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.checking.case import (
    Arguments,
    Benchmark,
    Case,
    Draw,
    GpuBenchmark,
)
from kernel_loader.extensions.ops.optimizers.reference import lamb_step

Function = Callable[..., Any]
Shapes = Sequence[tuple[int, ...]]

# Sized as in transformers, of 30 and 528 million parameters.
_CPU_MODEL = ((8192, 1024), *((1024, 1024), (1024,), (2048, 1024), (1024,)) * 7)
_GPU_LAYER = (*[(2048, 2048)] * 4, *[(5632, 2048)] * 3, (2048,), (2048,))
_GPU_MODEL = ((32000, 2048), *_GPU_LAYER * 9)
_GPU_ELEMENTS = sum(map(math.prod, _GPU_MODEL))
_SMALL_TENSORS = ((64,),) * 100  # for the host's time
_DTYPES = ("float32", "bfloat16")
_MOMENTS = ("exp_avgs", "exp_avg_sqs")
_LAMB = dict(step=1, lr=1e-3, betas=(0.9, 0.999), eps=1e-6)
_ADAMW = _LAMB | dict(eps=1e-8, weight_decay=0.01, decoupled_weight_decay=True)


def _model_case(
    name: str, shapes: Shapes, states: Sequence[str], settings: Arguments, masters: bool = False
) -> Case:
    def make(draw: Draw) -> Arguments:
        lists = {role: [draw(*shape) for shape in shapes] for role in ("params", "grads")}
        if masters:
            lists["masters"] = [param.float() for param in lists["params"]]
        for role in states:
            lists[role] = [torch.zeros_like(like) for like in lists.get("masters", lists["params"])]
        return lists | settings

    return Case(name, make, dtypes=("bfloat16",) if masters else _DTYPES)


def _torch_optimizer(kind: Function, *names: str, **fixed: Any) -> Function:
    """The `step` of a torch optimizer, given the case's settings of these names."""

    def prepare(params: list[Tensor], grads: list[Tensor], **case: Any) -> Any:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return kind(params, **{name: case[name] for name in names}, **fixed).step

    return prepare


def _on_masters(rival: Function) -> Function:
    """Master weights as they are kept around a torch optimizer, with a copy each way."""

    def prepare(
        params: list[Tensor], grads: list[Tensor], masters: list[Tensor], **case: Any
    ) -> Callable[[], None]:
        wide = [grad.float() for grad in grads]
        step_masters = rival(masters, wide, **case)

        def step() -> None:
            torch._foreach_copy_(wide, grads)
            step_masters()
            torch._foreach_copy_(params, masters)

        return step

    return prepare


def _fused_sgd(params: list[Tensor], grads: list[Tensor], **case: Any) -> Any:
    if params[0].is_cpu and params[0].dtype != torch.float32:
        raise NotImplementedError("torch's fused SGD leaves half-precision CPU tensors unchanged")
    return _torch_optimizer(torch.optim.SGD, "lr", "momentum", fused=True)(params, grads, **case)


def _step_rows(
    op: str,
    name: str,
    states: Sequence[str],
    settings: Arguments,
    rivals: Mapping[str, Function],
    passes: int,
    with_masters: Mapping[str, Function],
    bytes_with_masters: int,
) -> list[Benchmark]:
    """A step must read or write `passes` lists, or else `bytes_with_masters` for an element."""
    case = functools.partial(_model_case, states=states, settings=settings)
    masters = case(f"{name}_528M_masters", _GPU_MODEL, masters=True)
    copied, copied_with_masters = _GPU_ELEMENTS * passes / 2, _GPU_ELEMENTS * bytes_with_masters / 4
    return [
        Benchmark(case(f"{name}_30M", _CPU_MODEL), rivals, op),
        GpuBenchmark(case(f"{name}_528M", _GPU_MODEL), rivals, "gpu", elements_copied=copied),
        GpuBenchmark(masters, with_masters, "gpu", elements_copied=copied_with_masters),
        GpuBenchmark(case(f"{name}_100_small", _SMALL_TENSORS), rivals, "gpu-host"),
    ]


def adam_rows() -> list[Benchmark]:
    adamw = functools.partial(
        _torch_optimizer, torch.optim.AdamW, "lr", "betas", "eps", "weight_decay"
    )
    rivals = {"fused": adamw(fused=True), "eager": adamw()}
    with_masters = {"fused": _on_masters(rivals["fused"])}
    return _step_rows("adam_step", "adamw", _MOMENTS, _ADAMW, rivals, 7, with_masters, 30)


def sgd_rows() -> list[Benchmark]:
    rivals = {"eager": _torch_optimizer(torch.optim.SGD, "lr", "momentum"), "fused": _fused_sgd}
    states, settings = ("momentum_buffers",), dict(lr=1e-3, momentum=0.9)
    with_masters = {"fused": _on_masters(_fused_sgd)}
    return _step_rows("sgd_step", "momentum", states, settings, rivals, 5, with_masters, 22)


def lamb_rows() -> list[Benchmark]:
    """torch has no LAMB, so the rival is our plain-torch one."""
    rivals: dict[str, Function] = {"eager": functools.partial(functools.partial, lamb_step)}
    return _step_rows("lamb_step", "lamb", _MOMENTS, _LAMB, rivals, 10, rivals, 44)


def grad_norm_rows() -> list[Benchmark]:
    def case(name: str, shapes: Shapes) -> Case:
        return Case(name, lambda draw: {"grads": [draw(*size) for size in shapes]}, dtypes=_DTYPES)

    rivals = {"eager": lambda grads: lambda: torch.nn.utils.get_total_norm(grads).float()}
    return [
        Benchmark(case("30M", _CPU_MODEL), rivals, "grad_norm"),
        GpuBenchmark(case("528M", _GPU_MODEL), rivals, "gpu", elements_copied=_GPU_ELEMENTS / 2),
        GpuBenchmark(case("100_small", _SMALL_TENSORS), rivals, "gpu-host"),
    ]
