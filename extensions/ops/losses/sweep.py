"""The launches of `linear_cross_entropy`: one loop over chunks of tokens, for every backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.ops.losses.formulas import Reduction, chunk_tokens, wide_dtype
from kernel_loader.extensions.ops.losses.projection import Projection

Chunk = slice | Tensor  # a run of tokens, or the indices of tokens that are not ignored
# Each product reads or writes the whole weight, which a GPU hides behind about this many tokens.
_FAST_TOKENS = 1024
_MOST_FLOAT16_TOKENS = 16384  # a sum over more would leave each term too little of the range
ALIGNED_ROWS = 64  # a GPU's fastest products cannot read rows of, say, 50,257 elements


class Scoring(NamedTuple):
    ignore_index: int
    label_smoothing: float
    softcap: float  # 0 for none
    logit_scale: float


class Sweep:
    """A backend supplies `_score`. Nothing here waits for the device."""

    def forward(
        self,
        loss: Tensor,
        early_hidden: Tensor | None,
        early_weight: Tensor | None,
        early_bias: Tensor | None,
        reduction: Reduction,
        **inputs: Any,
    ) -> None:
        target = inputs["target"]
        divisor = (target.long() != inputs["ignore_index"]).sum() if reduction == "mean" else 1
        scale = loss.new_ones(()) / divisor
        with without_autocast(loss.device.type), torch.no_grad():
            losses = self._sweep((early_hidden, early_weight, early_bias), scale, **inputs)
        if reduction != "none":  # some accelerators have no float64
            losses = losses.sum(dtype=torch.float64 if loss.is_cpu else loss.dtype) / divisor
        loss.copy_(losses)

    def backward(
        self,
        grad_hidden: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        **inputs: Any,
    ) -> None:
        with without_autocast(inputs["weight"].device.type), torch.no_grad():
            self._sweep((grad_hidden, grad_weight, grad_bias), **inputs)

    def _score(
        self, logits: Tensor, target: Tensor, scales: Tensor | None, scoring: Scoring
    ) -> Tensor:
        """Each row's loss. Given their gradients as `scales`, the logits become their own."""
        raise NotImplementedError

    def _chunks(self, target: Tensor, ignore_index: int, weight: Tensor) -> Sequence[Chunk]:
        """The first is the largest. Chunks of like sizes are the fewest that fit, and aligned."""
        tokens = len(target)
        most = chunk_tokens(len(weight), weight.device, weight.element_size())
        most = min(most, max(_FAST_TOKENS, _divided(tokens, 256) * 128))  # half of them at most
        if weight.dtype == torch.float16:
            most = min(most, _MOST_FLOAT16_TOKENS)
        step = _divided(tokens, 128 * _divided(tokens, most)) * 128
        return [slice(first, first + step) for first in range(0, tokens, step)]

    def _projection(self, weight: Tensor, bias: Tensor | None, most_tokens: int) -> Projection:
        return Projection(weight, bias, most_tokens, ALIGNED_ROWS if weight.is_cuda else 1)

    def _sweep(
        self,
        grads: Sequence[Tensor | None],
        scales: Tensor,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        ignore_index: int,
        label_smoothing: float,
        softcap: float,
        logit_scale: float,
        **_: bool,
    ) -> Tensor:
        """Each token's loss. Fills in the gradients of their sum weighted by `scales`."""
        if target.shape != hidden.shape[:-1]:
            raise ValueError("target must have the shape of hidden without its last dimension")
        scoring = Scoring(ignore_index, label_smoothing, softcap, logit_scale)
        grad_hidden, grad_weight, grad_bias = grads
        wanted = [grad for grad in grads if grad is not None]
        losses = weight.new_zeros(target.shape, dtype=wide_dtype(weight))
        hidden, target = hidden.reshape(target.numel(), weight.shape[1]), target.reshape(-1)
        chunks = self._chunks(target, ignore_index, weight) if len(target) else ()
        for grad in wanted:
            if grad is not grad_weight or not chunks:
                grad.zero_()
        if not chunks:
            return losses
        projection, stretch = self._projection(weight, bias, len(target[chunks[0]])), None
        ignored = None
        if wanted:
            scales = scales.expand(losses.shape).reshape(-1)
            if isinstance(chunks[0], slice):
                ignored = target.long() == ignore_index
                scales = scales.masked_fill(ignored, 0)
            stretch = projection.stretch(scales, logit_scale)
            scales = scales if stretch is None else scales * stretch

        for tokens in chunks:
            rows = hidden[tokens].to(projection.dtype)
            if ignored is not None:  # a NaN in an ignored row would spoil the weight's gradient
                rows = rows.masked_fill(ignored[tokens][:, None], 0)
            logits = projection.logits(rows)
            chunk_scales = scales[tokens] if wanted else None
            losses.view(-1)[tokens] = self._score(logits, target[tokens], chunk_scales, scoring)
            if grad_hidden is not None:
                found = projection.grad_hidden(logits)
                grad_hidden.view(hidden.shape)[tokens] = found.to(grad_hidden.dtype)
            if grad_weight is not None:
                projection.add_grad_weight(grad_weight, logits, rows, tokens is chunks[0])
            if grad_bias is not None:
                projection.add_grad_bias(grad_bias, logits)
            del logits  # before the next chunk's exist
        if stretch is not None:
            for grad in wanted:
                grad /= stretch
        return losses


def _divided(count: int, by: int) -> int:
    """Rounded up."""
    return -(-count // by)
