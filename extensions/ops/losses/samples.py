"""The losses' independent formulas, sample calls and benchmarks."""

import functools
import importlib
from dataclasses import replace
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
    GpuBenchmark,
)
from kernel_loader.extensions.core.checking.rivals import Function, eager_and_compiled, eager_only
from kernel_loader.extensions.ops.losses import CROSS_ENTROPY, LINEAR_CROSS_ENTROPY
from kernel_loader.extensions.shared.products import samples as linear

LOSS_GRAD, HEAD_GRAD = ("logits",), ("hidden", "weight", "bias")
TOKENS, WIDTH, CLASSES = 4096, 576, 49152  # of a small language model
GPU_CLASSES = 128256


def textbook_loss(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    surprise = -logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    counted = target.long() != ignore_index
    losses = surprise.gather(-1, (target.long() * counted)[..., None])[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * surprise.mean(-1)
    losses = losses.where(counted, 0)
    if reduction == "none":
        return losses
    return losses.sum() / counted.sum() if reduction == "mean" else losses.sum()


def _targets(draw: Draw, rows: tuple[int, ...], classes: int, ignored: float, mark: int) -> Tensor:
    """Random classes, of which the share `ignored` is replaced by `mark`."""
    return draw.integers(0, classes, *rows).masked_fill(draw.bools(*rows, true=ignored), mark)


def _probe_options(call: Call) -> dict[str, Any]:
    samples = dict(ignore_index=1, label_smoothing=0.2, reduction="sum")
    samples.update(softcap=0.7, logit_scale=1.5)
    return {name: value for name, value in samples.items() if name in call.options}


def loss(
    name: str, rows: tuple[int, ...], classes: int, ignored: float = 0.0, **options: Any
) -> Case:
    def make(draw: Draw) -> Arguments:
        target = _targets(draw, rows, classes, ignored, options.get("ignore_index", -100))
        return dict(logits=draw(*rows, classes), target=target, **options)

    return Case(name, make, LOSS_GRAD)


def _shifted(draw: Draw) -> Arguments:
    target = draw.integers(0, 37, 2, 6).int()
    return dict(logits=draw(2, 6, 40)[:, :-1, 3:], target=target[:, 1:], reduction="none")


def _transposed(draw: Draw) -> Arguments:
    return dict(logits=draw(21, 5).t(), target=draw.integers(0, 21, 1).expand(5))


def _masked_classes(draw: Draw) -> Arguments:
    logits = draw(3, 1100)
    logits[0, :1050] = logits[1, 5:1060] = -torch.inf
    return dict(logits=logits, target=draw.integers(1060, 1100, 3), reduction="none")


def _large_logits(draw: Draw) -> Arguments:
    logits = draw(4, 1500, std=30) - 9000
    return dict(logits=logits, target=logits.argmax(-1), label_smoothing=0.1, reduction="none")


def textbook_head(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    **options: Any,
) -> Tensor:
    logits = logit_scale * linear.textbook(hidden, weight, bias)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    return textbook_loss(logits, target, **options)


def head(
    name: str,
    tokens: tuple[int, ...],
    width: int,
    classes: int,
    bias: bool = False,
    ignored: float = 0.3,
    **options: Any,
) -> Case:
    def make(draw: Draw) -> Arguments:
        layer = linear.layer(name, tokens, width, classes, bias).make(draw)
        mark = options.get("ignore_index", -100)
        target = _targets(draw, tokens, classes, ignored, mark)
        return dict(hidden=layer.pop("x"), target=target, **layer, **options)

    return Case(name, make, HEAD_GRAD)


def _strided(draw: Draw) -> Arguments:
    target = draw.integers(0, 21, 2, 6).int()[:, 1:]
    hidden, weight = draw(2, 6, 16)[:, :-1, ::2], draw(8, 21, std=0.3).t()
    return dict(hidden=hidden, weight=weight, target=target, bias=draw(42)[::2], reduction="sum")


def _torch_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target).float()


def unfused(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight, bias).float(), target)


def _widened_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def _liger(name: str, *arguments: Tensor | None, **keywords: Tensor | None) -> Function:
    functions = importlib.import_module("liger_kernel.transformers.functional")
    return functools.partial(getattr(functions, f"liger_{name}"), *arguments, **keywords)


def _liger_loss(logits: Tensor, target: Tensor) -> Function:
    return _liger("cross_entropy", logits.clone(), target)  # it overwrites the logits


def _liger_head(hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> Function:
    return _liger("fused_linear_cross_entropy", hidden, weight, target, bias=bias)


def _gpu_loss_benchmarks(rows: int = 4096) -> list[Benchmark]:
    rivals = eager_and_compiled(_widened_loss) | {"liger": _liger_loss}
    large, small = (
        replace(loss(f"{height}x{width}", (height,), width), dtypes=("bfloat16",))
        for height, width in [(rows, GPU_CLASSES), (1, 4096)]
    )
    one_pass = rows * GPU_CLASSES / 2  # forward reads the logits; backward reads and writes
    return [
        GpuBenchmark(large, rivals, "gpu", elements_copied=one_pass),
        GpuBenchmark(large, rivals, "gpu-backward", backward=True, elements_copied=3 * one_pass),
        GpuBenchmark(small, rivals, "gpu-host"),
    ]


def _gpu_head_benchmarks(tokens: int = 8192, width: int = 2048) -> list[Benchmark]:
    rivals = eager_and_compiled(unfused) | {"liger": _liger_head}
    case = head(f"{tokens}x{width}x{GPU_CLASSES}", (tokens,), width, GPU_CLASSES, ignored=0.0)
    case, product = replace(case, dtypes=("bfloat16",)), 2 * tokens * width * GPU_CLASSES
    return [
        GpuBenchmark(case, rivals, "gpu", flops=product),
        GpuBenchmark(case, rivals, "gpu-backward", backward=True, flops=3 * product),
    ]


_LOSS = replace(loss(f"512x{CLASSES}", (512,), CLASSES), dtypes=("float32", "bfloat16"))
_HEAD = head(f"{TOKENS}x{WIDTH}x{CLASSES}_backward", (TOKENS,), WIDTH, CLASSES, ignored=0.0)
_RIVALS = eager_and_compiled(_torch_loss)

CROSS_ENTROPY.samples(
    (
        loss("mean", (19,), 101, ignored=0.3),
        loss(
            "smoothed_sum", (2, 3), 2500, 0.3, label_smoothing=0.1, reduction="sum", ignore_index=7
        ),
        loss("each_row", (2, 3, 4), 3, ignored=0.3, reduction="none"),
        loss("one_row", (), 17),
        loss("all_ignored", (3,), 9, ignored=1.0),
        loss("no_rows", (0,), 9, reduction="sum"),
        Case("shifted", _shifted, LOSS_GRAD),
        Case("transposed", _transposed, LOSS_GRAD),
        Case("masked_classes", _masked_classes, LOSS_GRAD, extreme=True),
        Case("large_logits", _large_logits, LOSS_GRAD, extreme=True),
    ),
    formula=textbook_loss,
    probe=lambda call: loss("probe", (8,), 5, ignored=0.3, **_probe_options(call)),
    benchmarks=[
        Benchmark(_LOSS, _RIVALS, "cross_entropy", elements_read=512 * CLASSES),
        Benchmark(
            replace(_LOSS, name=f"{_LOSS}_backward"), _RIVALS, "cross_entropy", backward=True
        ),
        *_gpu_loss_benchmarks(),
    ],
)
LINEAR_CROSS_ENTROPY.samples(
    (
        head("mean", (19,), 24, 101),
        head(
            "smoothed_sum",
            (2, 9),
            16,
            50,
            True,
            label_smoothing=0.1,
            reduction="sum",
            ignore_index=7,
        ),
        head("each_token", (3, 7), 9, 33, True, reduction="none"),
        head("capped", (19,), 24, 101, softcap=1.3),
        head("scaled", (2, 9), 16, 50, True, logit_scale=-0.3, reduction="none"),
        head(
            "scaled_and_capped",
            (7,),
            9,
            1100,
            True,
            softcap=2.5,
            logit_scale=4.0,
            label_smoothing=0.1,
        ),
        head("one_token", (), 8, 17, ignored=0.0),
        head("all_ignored", (3,), 8, 9, True, ignored=1.0),
        head("no_tokens", (0,), 8, 9, reduction="sum"),
        Case("strided", _strided, HEAD_GRAD),
    ),
    formula=textbook_head,
    probe=lambda call: head("probe", (8,), 8, 5, "bias" in call.options, **_probe_options(call)),
    benchmarks=[
        Benchmark(
            replace(_HEAD, dtypes=("float32",)),
            eager_only(unfused),
            "linear_cross_entropy",
            backward=True,
            flops=6 * TOKENS * WIDTH * CLASSES,
        ),
        *_gpu_head_benchmarks(),
    ],
)
