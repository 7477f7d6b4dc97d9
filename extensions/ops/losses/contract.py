"""The losses' references, checks, outputs and gradients.

Features: label_smoothing, and for `linear_cross_entropy` also softcap and logit_scale.

`linear_cross_entropy` keeps its gradients in float32 until backward scales them, so a gradient
scaler still saves small float16 ones. With `reduction="none"`, backward computes the logits again.
"""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES, INDEX_DTYPES, Finite, check_dtype
from kernel_loader.extensions.core.call import Facts
from kernel_loader.extensions.core.indices import guarded
from kernel_loader.extensions.ops.losses import CROSS_ENTROPY, LINEAR_CROSS_ENTROPY
from kernel_loader.extensions.ops.losses.formulas import (
    Reduction,
    head_loss,
    is_jit_tracing,
    log_softmax,
    loss_of_log_softmax,
)
from kernel_loader.extensions.ops.losses.gradients import (
    empty_gradients,
    empty_loss,
    head_gradients,
    may_work_in_place,
    taken_early,
)
from kernel_loader.extensions.ops.losses.in_torch import swept_loss
from kernel_loader.extensions.shared.products.checks import check_projection
from kernel_loader.extensions.shared.softcap import Softcap


@CROSS_ENTROPY.reference
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: Finite = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """torch's `cross_entropy`, but with the classes in the last dimension of `logits`.

    `target` holds class indices. The loss is float32 even for half logits, so do not widen them
    first.
    """
    classes = logits.shape[-1]
    target, bad = guarded("target", target, classes, "classes", ignore_index)
    rows, wanted = logits.reshape(-1, classes), target.reshape(-1).long()
    if rows.is_cpu and (torch.is_grad_enabled() or is_jit_tracing()):
        # As in our kernels, NaN in an ignored row gets no gradient. Elsewhere this may be the only
        # backend, and must not be slower than torch.
        rows = rows.masked_fill((wanted == ignore_index)[:, None], 0)
    loss = loss_of_log_softmax(log_softmax(rows), wanted, ignore_index, label_smoothing, reduction)
    return _spoiled(loss.view(target.shape) if reduction == "none" else loss, bad)


@LINEAR_CROSS_ENTROPY.reference
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: Finite = 0.0,
    reduction: Reduction = "mean",
    softcap: Softcap | None = None,
    logit_scale: Finite = 1.0,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), target)`, a chunk of tokens at a time.

    The logits are multiplied by `logit_scale`, and then become `softcap * tanh(logits / softcap)`.
    With `"mean"` or `"sum"`, the forward call also computes the gradients, so evaluate under
    `torch.no_grad()`.
    """
    target, bad = guarded("target", target, weight.shape[0], "classes", ignore_index)
    tensors = (hidden, weight, bias, target)
    loss_of = swept_loss if may_work_in_place(*tensors) else head_loss
    loss = loss_of(*tensors, ignore_index, label_smoothing, softcap or 0.0, logit_scale, reduction)
    return _spoiled(loss, bad)


def _spoiled(loss: Tensor, bad: Tensor | None) -> Tensor:
    """NaN, with its gradients, where a target was out of range."""
    if bad is None:
        return loss
    return loss * torch.ones_like(loss).masked_fill(bad if loss.dim() else bad.any(), torch.nan)


@CROSS_ENTROPY.check
def _check(logits: Tensor, target: Tensor, ignore_index: int, label_smoothing: float) -> Facts:
    check_dtype("logits", logits, FLOAT_DTYPES)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; it needs at least one class")
    _check_target(target, "logits", logits)
    return Facts(_features(ignore_index, label_smoothing))


@LINEAR_CROSS_ENTROPY.check
def _check_head(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    logit_scale: float,
) -> Facts:
    check_projection("hidden", hidden, weight, bias)
    if weight.shape[0] == 0:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it needs at least one class")
    _check_target(target, "hidden", hidden)
    features = _features(ignore_index, label_smoothing)
    features += ["softcap"] if softcap else []
    features += ["logit_scale"] if logit_scale != 1 else []
    return Facts(features, size=None)


def _check_target(target: Tensor, name: str, rows: Tensor) -> None:
    check_dtype("target", target, INDEX_DTYPES)
    if target.shape != rows.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}; it must be {tuple(rows.shape[:-1])}, "
            f"the shape of {name} without its last dimension"
        )


def _features(ignore_index: int, label_smoothing: float) -> list[str]:
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index is {ignore_index}; it must fit in 64 bits")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; it must be from 0 to 1")
    return ["label_smoothing"] if label_smoothing != 0 else []


@CROSS_ENTROPY.outputs("loss", internal=["softmax"])
def _loss_and_softmax(target: Tensor, reduction: Reduction) -> tuple[Tensor, Tensor]:
    """`softmax` has each row's largest logit, and its sum of exponentials."""
    softmax = target.new_empty((target.numel(), 2), dtype=torch.float32)
    return empty_loss(target, reduction), softmax


@LINEAR_CROSS_ENTROPY.steps
def _project_and_score(
    kernels: Any,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
    softcap: float | None,
    logit_scale: float,
) -> Any:
    wanted = taken_early(reduction, hidden, weight, bias)
    settings = (ignore_index, label_smoothing, softcap or 0.0, logit_scale, reduction)
    return kernels.forward(hidden, weight, bias, target, *settings, *wanted)[0]


@LINEAR_CROSS_ENTROPY.outputs("loss", internal=["early_hidden", "early_weight", "early_bias"])
def _loss_and_early_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    label_smoothing: float,
    softcap: float,
    logit_scale: float,
    reduction: Reduction,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    early = empty_gradients(hidden, weight, for_hidden, for_weight, for_bias)
    return empty_loss(target, reduction), *early


@LINEAR_CROSS_ENTROPY.outputs("grad_hidden", "grad_weight", "grad_bias", of="backward")
def _late_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    label_smoothing: float,
    softcap: float,
    logit_scale: float,
    scales: Tensor,
    wants_hidden: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> tuple[Tensor | None, ...]:
    """`scales` is the gradient of each token's loss, or one for them all."""
    return empty_gradients(hidden, weight, wants_hidden, wants_weight, wants_bias)


@LINEAR_CROSS_ENTROPY.gradient
def _scale_or_compute_again(
    kernels: Any,
    grad_loss: Tensor,
    early_hidden: Tensor,
    early_weight: Tensor,
    early_bias: Tensor,
    wants_hidden: bool,
    wants_weight: bool,
    wants_bias: bool,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
    reduction: Reduction,
    **inputs: Any,
) -> dict[str, Tensor | None]:
    wanted = (wants_hidden, wants_weight, wants_bias)
    is_early = wanted == (for_hidden, for_weight, for_bias)
    early = (early_hidden, early_weight, early_bias) if is_early else None
    grads = head_gradients(kernels.backward, grad_loss, early, wanted, reduction, inputs)
    return dict(zip(("hidden", "weight", "bias"), grads, strict=True))
