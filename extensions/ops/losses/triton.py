"""The losses' launches on a GPU: our Triton kernels, and torch's matrix products."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.indices import check_range
from kernel_loader.extensions.ops.losses import triton_kernels as kernels
from kernel_loader.extensions.ops.losses.formulas import Reduction
from kernel_loader.extensions.ops.losses.projection import Projection
from kernel_loader.extensions.ops.losses.sweep import ALIGNED_ROWS, Scoring, Sweep
from kernel_loader.extensions.shared.triton.launch import WITH_ASSERTIONS, gpu_of, launch
from kernel_loader.extensions.shared.triton.rows import Rows, coded, rows_of

_NARROW = 2048  # rows up to this wide may share a program
_BLOCK, _WARPS = 4096, 4  # of wider rows: enough for each thread to pay for the sums across threads
_FEW_ROWS_FACTOR = 4  # rows too few to fill the GPU get this many times the threads
_REDUCED_BLOCK = 4096
# Fused into `logit * factor - peak`, the product is not rounded as the peak was.
_UNFUSED = {"enable_fp_fusion": False}


class _Logits:
    """The two passes over rows of logits."""

    def __init__(
        self, logits: Tensor, target: Tensor, scoring: Scoring, classes: int | None = None
    ) -> None:
        if logits.dim() == 0 or target.shape != logits.shape[:-1] or target.is_floating_point():
            raise ValueError("target must hold one integer for each row of logits")
        self._logits, self._logit_scale = logits, float(scoring.logit_scale)
        self._rows = rows = _tiling(logits)
        self.target = target.contiguous()
        ignore_index, smoothing, softcap, _ = scoring
        is_scaled = softcap or self._logit_scale != 1
        self._arguments = (
            logits,
            self.target,
            rows.sizes,
            rows.strides[0],
            None if classes is None else coded(classes),
            ignore_index,
            float(smoothing) or None,
            self._logit_scale / (softcap or 1) if is_scaled else None,
            float(softcap) or None,
            rows.unit,
            rows.tile_height,
        )

    def losses(self, losses: Tensor, softmax: Tensor) -> None:
        rows, logits = self._rows, self._logits
        are_few = rows.across > _FEW_ROWS_FACTOR and rows.down < 2 * gpu_of(logits).processors
        factor = _FEW_ROWS_FACTOR if are_few else 1
        arguments = losses, softmax, *self._arguments, factor * rows.block
        options: dict[str, Any] = {"num_warps": factor * rows.warps, **_UNFUSED, **WITH_ASSERTIONS}
        launch(kernels.row_losses, (rows.down,), logits, *arguments, **options)

    def gradients(self, grad: Tensor, softmax: Tensor, scales: Tensor) -> None:
        """`scales` is the gradient of each row's loss, or one for them all."""
        rows, scales = self._rows, scales.reshape(-1)
        if softmax.shape != (rows.height, 2) or len(scales) not in (1, rows.height):
            raise ValueError("softmax and the loss's gradient must fit the rows of logits")
        of_rows = scales, scales.stride(0) if len(scales) > 1 else 0, self._logit_scale
        arguments = *of_rows, softmax.contiguous(), *self._arguments, rows.block, rows.across > 1
        options: dict[str, Any] = {"num_warps": rows.warps, **_UNFUSED}
        launch(kernels.logit_gradients, rows.grid, grad, grad, *arguments, **options)


def _tiling(logits: Tensor) -> Rows:
    rows = rows_of(logits, widest=_NARROW)
    if rows.across <= 1:
        return rows
    across = -(-rows.width // _BLOCK)
    return rows._replace(tile_height=1, down=rows.height, block=_BLOCK, across=across, warps=_WARPS)


def _reduce(out: Tensor, values: Tensor, target: Tensor | None, ignore_index: int) -> Tensor:
    counts = coded(values.numel()), coded(0 if target is None else target.numel())
    arguments = out, values, target, *counts, ignore_index, _REDUCED_BLOCK
    launch(kernels.reduced, (1,), out, *arguments, num_warps=8)
    return out


class _CrossEntropy:
    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        ignore_index: int,
        label_smoothing: float,
        reduction: Reduction,
        loss: Tensor,
        softmax: Tensor,
    ) -> None:
        rows = _Logits(logits, target, Scoring(ignore_index, label_smoothing, 0.0, 1.0))
        check_range("target", target, logits.shape[-1], "classes", ignore_index)
        losses = loss if reduction == "none" else loss.new_empty(target.shape)
        rows.losses(losses, softmax)
        if reduction != "none":
            _reduce(loss, losses, rows.target if reduction == "mean" else None, ignore_index)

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
        rows = _Logits(logits, target, Scoring(ignore_index, label_smoothing, 0.0, 1.0))
        if reduction == "mean":
            scale = grad_loss.view(())
            grad_loss = _reduce(torch.empty_like(scale), scale, rows.target, ignore_index)
        rows.gradients(grad_logits, softmax, grad_loss)


class _LinearCrossEntropy(Sweep):
    def _projection(self, weight: Tensor, bias: Tensor | None, most_tokens: int) -> Projection:
        return Projection(weight, bias, most_tokens, ALIGNED_ROWS)

    def _score(
        self, logits: Tensor, target: Tensor, scales: Tensor | None, scoring: Scoring
    ) -> Tensor:
        height, classes = logits.shape
        check_range("target", target, classes, "classes", scoring.ignore_index)
        # With its padding, a row is read and written in whole vectors.
        width = classes + -classes % ALIGNED_ROWS
        padded = logits.as_strided((height, width), (width, 1))
        rows = _Logits(padded, target, scoring, None if width == classes else classes)
        losses = logits.new_empty(height, dtype=torch.float32)
        softmax = losses.new_empty(height, 2)
        rows.losses(losses, softmax)
        if scales is not None:
            rows.gradients(padded, softmax, scales)
        return losses


cross_entropy, linear_cross_entropy = _CrossEntropy(), _LinearCrossEntropy()
