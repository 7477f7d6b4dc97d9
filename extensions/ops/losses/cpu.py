"""The losses' launches: our CPU kernels, and the fastest matrix product at hand."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from kernel_loader.extensions.core.indices import check_range
from kernel_loader.extensions.ops.losses.formulas import Reduction, chunk_tokens
from kernel_loader.extensions.ops.losses.projection import Projection
from kernel_loader.extensions.ops.losses.sweep import Scoring, Sweep
from kernel_loader.extensions.runtime.native import NativeLibrary
from kernel_loader.extensions.shared.products import host
from kernel_loader.extensions.shared.products.onednn import onednn_product, onednn_wins

_REDUCTIONS = get_args(Reduction)


class CrossEntropy:
    def __init__(self, library: NativeLibrary) -> None:
        self._forward, self._backward = library.forward, library.backward

    def forward(self, logits: Tensor, loss: Tensor, softmax: Tensor, **inputs: Any) -> None:
        try:
            self._forward(loss=loss, softmax=softmax, **_fields(logits, **inputs))
        except ValueError:
            _name_bad_class(inputs["target"], logits.shape[-1], inputs["ignore_index"])
            raise

    def backward(
        self,
        logits: Tensor,
        target: Tensor,
        ignore_index: int,
        label_smoothing: float,
        reduction: Reduction,
        softmax: Tensor,
        grad_loss: Tensor,
        grad_logits: Tensor,
    ) -> None:
        fields = _fields(logits, target, ignore_index, label_smoothing, reduction)
        grad = grad_logits.view(fields["logits"].shape)
        self._backward(loss=grad_loss, softmax=softmax, grad=grad, **fields)


def _fields(
    logits: Tensor, target: Tensor, ignore_index: int, label_smoothing: float, reduction: Reduction
) -> dict[str, Any]:
    """Two dimensions of rows, so that a language model's `logits[:, :-1]` is not copied."""
    if logits.dim() != 3:
        rows = math.prod(logits.shape[:-1])
        logits, target = logits.reshape(1, rows, logits.shape[-1]), target.reshape(1, rows)
    return dict(
        logits=logits,
        target=target,
        ignore_index=ignore_index,
        smoothing=label_smoothing,
        reduction=_REDUCTIONS.index(reduction),
    )


def _name_bad_class(target: Tensor, classes: int, ignore_index: int) -> None:
    check_range("target", target, classes, "classes", ignore_index)


class LinearCrossEntropy(Sweep):
    def __init__(self, library: NativeLibrary) -> None:
        self._chunk = library.chunk

    def _chunks(self, target: Tensor, ignore_index: int, weight: Tensor) -> Sequence[Tensor]:
        """Ignored tokens cost nothing."""
        counted = (target.long() != ignore_index).nonzero()[:, 0]
        count = -(-len(counted) // chunk_tokens(len(weight), weight.device))
        return counted.tensor_split(count) if count else ()

    def _projection(self, weight: Tensor, bias: Tensor | None, most_tokens: int) -> Projection:
        # Never float16, in which the gradient of an unlikely class underflows.
        tuned = weight.dtype == torch.bfloat16 and "bfloat16" not in host.this_host().slow_halves
        if not tuned:
            weight, bias = weight.float(), None if bias is None else bias.float()
        if onednn_wins(weight[:1].expand(most_tokens, weight.shape[1]), weight):
            return _OneDnnProjection(weight, bias)
        return Projection(weight, bias, most_tokens)

    def _score(
        self, logits: Tensor, target: Tensor, scales: Tensor | None, scoring: Scoring
    ) -> Tensor:
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        try:
            self._chunk(
                logits=logits,
                target=target,
                losses=losses,
                scales=scales,
                smoothing=scoring.label_smoothing,
                softcap=scoring.softcap,
                logit_scale=scoring.logit_scale,
            )
        except ValueError:
            _name_bad_class(target, logits.shape[1], scoring.ignore_index)
            raise
        return losses


class _OneDnnProjection(Projection):
    """Its products allocate their results."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias, most_tokens=0)
        self._by_blocks = True

    def logits(self, hidden: Tensor) -> Tensor:
        return onednn_product(hidden, self._weight, self._bias)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        return onednn_product(a, b.t())
