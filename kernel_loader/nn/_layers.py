"""Subclasses that replace only `forward`, and hold no state of their own."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernel_loader._ops import kernel
from kernel_loader.extensions.autocast import autocast_dtype


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` through the `linear` op."""

    def forward(self, input: Tensor) -> Tensor:
        if _is_for_torch(input) or is_decoding_step(input):
            return torch.nn.Linear.forward(self, input)
        out: Tensor = kernel("linear")(input, self.weight, self.bias)
        return out


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` through the `layer_norm` op."""

    def forward(self, input: Tensor) -> Tensor:
        if _is_for_torch(input) or is_decoding_step(input) or _autocast_may_widen(input):
            return torch.nn.LayerNorm.forward(self, input)
        parameters = (self.weight, self.bias)
        return _normalize("layer_norm", input, self.normalized_shape, parameters, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` through the `rms_norm` op."""

    def forward(self, x: Tensor) -> Tensor:
        if _is_for_torch(x) or _autocast_may_widen(x):
            return torch.nn.RMSNorm.forward(self, x)
        eps = self.eps
        if eps is None:
            eps = torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32).eps
        return _normalize("rms_norm", x, self.normalized_shape, (self.weight,), eps)


def is_decoding_step(x: Tensor) -> bool:
    """One token for each of a few sequences: a single call of torch's costs less than dispatch."""
    shape = x.shape
    return len(shape) == 3 and shape[1] == 1 and not is_compiling() and shape[0] < 8


def _is_for_torch(x: Tensor) -> bool:
    """Inputs that torch's layer takes and no op does, and proxies of torch.fx."""
    if not isinstance(x, Tensor):
        return True
    return x.is_nested or x.layout != torch.strided or not x.is_floating_point()


def _autocast_may_widen(x: Tensor) -> bool:
    """On accelerators, autocast makes torch's norms return float32."""
    return not x.is_cpu and autocast_dtype(x.device.type) is not None


def _normalize(
    op: str, x: Tensor, shape: Sequence[int], parameters: Sequence[Tensor | None], eps: float
) -> Tensor:
    dims = len(shape)
    if x.shape[-dims:] != tuple(shape):
        raise ValueError(f"the input has shape {tuple(x.shape)}; it must end in {tuple(shape)}")
    if dims == 1:
        out: Tensor = kernel(op)(x, *parameters, eps)
    else:
        flat = [None if parameter is None else parameter.flatten() for parameter in parameters]
        out = kernel(op)(x.flatten(-dims), *flat, eps).view(x.shape)
    return out
