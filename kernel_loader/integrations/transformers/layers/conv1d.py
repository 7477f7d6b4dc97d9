"""GPT-2's `Conv1D`, a linear layer whose weight is transposed."""

from typing import Any

from torch import Tensor

from kernel_loader._dispatch.ops import call_if
from kernel_loader._patching.libraries import Forward, Replacement
from kernel_loader._patching.products import LINEAR_CLASSES
from kernel_loader._patching.replacements import is_parametrized
from kernel_loader.nn._fit import fits_linear, is_plain, layer_check
from kernel_loader.nn._torch_serves import torch_serves


def conv1d_replacement(stock: type) -> Replacement | None:
    if stock.__name__ != "Conv1D" or not stock.__module__.startswith("transformers."):
        return None
    LINEAR_CLASSES[stock] = True
    return Replacement(_transposed_linear(stock), "linear")


def _transposed_linear(stock: Any) -> Forward:
    def forward(self: Any, x: Tensor) -> Any:
        if torch_serves("linear", x) or is_parametrized(self):
            return stock.forward(self, x)
        out = None
        if is_plain(weight := self.weight) and weight.dim() == 2:
            out = call_if("linear", _fits_transposed, self.nf, x, weight.t(), self.bias)
        return stock.forward(self, x) if out is None else out

    return forward


@layer_check
def _fits_transposed(outputs: Any, x: Any, weight: Tensor, bias: Any) -> bool:
    """The stock code views x as a matrix, and always adds a bias."""
    if bias is None or not fits_linear(x, weight, bias):
        return False
    return bool(x.is_contiguous() and x.numel() > 0 and weight.shape[0] == outputs)
