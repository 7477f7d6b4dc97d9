"""The three matrix products of the output layer, a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.requirements import release

# Where a product cannot add to its output, the weight's gradient grows by blocks of this height.
_BLOCK_CLASSES = 4096
_HALVES = (torch.bfloat16, torch.float16)
# The gradient of float16 logits is stretched to at most this, so that an unlikely class does not
# underflow. Products that are rounded to float16 need the rest of its range for their sums.
_FLOAT16_ROOM = 2.0**15
_ROOM_FOR_SUMS = 8.0


def multiplies_into_float32(weight: Tensor) -> bool:
    """Whether `mm` and `addmm` take `out_dtype` for this half weight.

    Before torch 2.10, `addmm` cannot add to float32. ROCm's support depends on its BLAS library.
    """
    if not weight.is_cuda or release(torch.__version__) < (2, 10):
        return False
    gpu = this_machine().device("cuda", weight.device.index)
    if gpu is None or gpu.capability is None or gpu.capability < (8, 0):
        return False
    if torch.cuda.tunable.is_enabled():  # which refuses a wider output
        return False
    return weight.dtype == torch.bfloat16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


class Projection:
    """By torch's products. Gradients are summed in float32, or in float64 for such a weight."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, most_tokens: int, row_multiple: int = 1
    ) -> None:
        """Each row of logits starts at a multiple of `row_multiple` elements."""
        self.dtype, self._weight, self._bias = weight.dtype, weight, bias
        self._widens = weight.dtype in _HALVES and multiplies_into_float32(weight)
        self._by_blocks = weight.dtype in _HALVES and not self._widens
        classes = len(weight)
        self._logits = weight.new_empty(most_tokens, classes + -classes % row_multiple)[:, :classes]

    def logits(self, hidden: Tensor) -> Tensor:
        """Valid until the next call."""
        out = self._logits[: len(hidden)]
        if self._bias is None:
            return torch.mm(hidden, self._weight.t(), out=out)
        return torch.addmm(self._bias, hidden, self._weight.t(), out=out)

    def stretch(self, scales: Tensor, logit_scale: float) -> Tensor | None:
        """A factor for the gradients of the tokens' losses, which fits the logits' to float16."""
        if self.dtype != torch.float16:
            return None
        largest = (scales.abs().max() * (abs(logit_scale) or 1)).clamp(min=1e-30)
        if not self._by_blocks or not self._weight.numel():
            return _FLOAT16_ROOM / largest
        # A token's gradients have magnitudes that sum to at most twice the largest possible one.
        least, most = self._weight.aminmax()
        sums = (2 * torch.maximum(-least, most).float()).clamp(min=_ROOM_FOR_SUMS)
        return _FLOAT16_ROOM / sums / largest

    def grad_hidden(self, grad_logits: Tensor) -> Tensor:
        if self._widens:
            return torch.mm(grad_logits, self._weight, out_dtype=torch.float32)
        return self._product(grad_logits, self._weight)

    def add_grad_weight(
        self, total: Tensor, grad_logits: Tensor, hidden: Tensor, is_first: bool
    ) -> None:
        """For the first chunk, `total` is not yet written."""
        if self._by_blocks:
            self._add_by_blocks(total, grad_logits, hidden, is_first)
            return
        widened: dict[str, Any] = {"out_dtype": torch.float32} if self._widens else {}
        if is_first:
            torch.mm(grad_logits.t(), hidden, **widened, out=total)
        else:
            torch.addmm(total, grad_logits.t(), hidden, **widened, out=total)

    def add_grad_bias(self, total: Tensor, grad_logits: Tensor) -> None:
        """CUDA widens as it reads. Other devices widen a copy, so they get a block at a time."""
        step = len(total) if total.is_cuda or self.dtype not in _HALVES else _BLOCK_CLASSES
        for block, columns in zip(total.split(step), grad_logits.split(step, 1), strict=True):
            block += columns.sum(0, dtype=total.dtype)

    def _add_by_blocks(
        self, total: Tensor, grad_logits: Tensor, hidden: Tensor, is_first: bool
    ) -> None:
        units = None
        if self.dtype == torch.float16:  # powers of two, by which no column's sum can overflow
            sums = hidden.abs().sum(0, dtype=torch.float32).clamp(min=2.0**-24)
            units = (sums / _ROOM_FOR_SUMS).log2().ceil().exp2()
            hidden = (hidden / units).half()
        blocks = zip(total.split(_BLOCK_CLASSES), grad_logits.split(_BLOCK_CLASSES, 1), strict=True)
        for block, columns in blocks:
            product = self._product(columns.t(), hidden)
            product = product if units is None else product * units
            (block.copy_ if is_first else block.add_)(product)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b)
