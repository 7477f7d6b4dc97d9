"""A linear layer on a `QuantizedWeight`."""

import torch
from torch import Tensor
from torch.nn import Parameter

from kernel_loader._dispatch.ops import kernel
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.nn._blocks import BlockLayer


class QuantizedLinear(BlockLayer, torch.nn.Linear):  # type: ignore[override]
    """`x @ weight.T + bias` through the `quantized_linear` op.

    `requires_grad_(True)` turns it into a float layer, whose weight can be trained.

    Its state dict has `weight`, in GGUF's bytes, `weight_format`, the format's name in ASCII, and
    `bias`. The name is stored because two formats may take as many bytes. It is a
    `torch.nn.Linear`, by which adapter libraries find it.
    """

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None) -> None:
        torch.nn.Module.__init__(self)
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(f"weight must be a QuantizedWeight, not {type(weight).__name__}")
        if bias is not None and not isinstance(bias, Tensor):
            raise TypeError(f"bias must be a tensor, not {type(bias).__name__}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be ({weight.shape[0]},)")
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            self._dtype = bias.dtype
        self._hold(weight)
        is_ready = bias is None or isinstance(bias, Parameter)
        self.register_parameter("bias", bias if is_ready else Parameter(bias))  # type: ignore[arg-type]

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, format: str = "q8_0") -> "QuantizedLinear":
        """The new layer shares the bias, and keeps no reference to the float weight."""
        layer = cls(QuantizedWeight.quantize(linear.weight, format), linear.bias)
        layer._dtype = linear.weight.dtype
        layer._renew_parameter()
        return layer

    def forward(self, input: Tensor) -> Tensor:
        if (substitute := self._substitute()) is not None:
            return torch.nn.functional.linear(input, substitute, self.bias)
        out: Tensor = kernel("quantized_linear")(input, self._blocks(), self.bias)
        return out

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"

    def _sizes(self) -> tuple[int, int]:
        return self.out_features, self.in_features
