"""The classes whose replacement is written out. Any other layer is recorded."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from kernel_loader import nn
from kernel_loader._dispatch.ops import call_if
from kernel_loader._patching import multihead, transformer
from kernel_loader._patching.libraries import Forward, Replacement, rules_of_class
from kernel_loader._patching.products import LINEAR_CLASSES
from kernel_loader._patching.recording.programs import computes_product
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.nn._fit import fits_linear, is_plain, layer_check
from kernel_loader.nn._torch_serves import torch_serves


def _linear(self: Any, x: Any) -> Any:
    """Where torch serves, skipping `Module.__getattr__` pays for asking."""
    held = self._parameters
    if "weight" in held and "bias" in held and torch_serves("linear", x):
        return F.linear(x, held["weight"], held["bias"])
    return nn.Linear.forward(self, x)


def _layer_norm(self: Any, x: Any) -> Any:
    held = self._parameters
    if "weight" in held and "bias" in held and torch_serves("layer_norm", x):
        return F.layer_norm(x, self.normalized_shape, held["weight"], held["bias"], self.eps)
    return nn.LayerNorm.forward(self, x)


_ON_PARAMETERS: dict[Forward, Forward] = {
    nn.Linear.forward: _linear,
    nn.LayerNorm.forward: _layer_norm,
}
_LAYER_OPS = "fused_linear, layer_norm, flash_attention"
# By `forward`, so that a subclass which inherits it is served alike.
_TORCHS: dict[Forward, Replacement] = {
    torch.nn.Linear.forward: Replacement(nn.Linear.forward, "linear"),
    torch.nn.LayerNorm.forward: Replacement(nn.LayerNorm.forward, "layer_norm"),
    torch.nn.RMSNorm.forward: Replacement(nn.RMSNorm.forward, "rms_norm"),
    multihead.STOCK: Replacement(multihead.forward, "linear, flash_attention", True),
    transformer.STOCK_ENCODER: Replacement(
        transformer.encoder, "its layers, on the real tokens alone", True
    ),
    transformer.STOCK_ENCODER_LAYER: Replacement(
        transformer.encoder_layer, _LAYER_OPS, True, transformer.why_torch_serves
    ),
    transformer.STOCK_DECODER_LAYER: Replacement(transformer.decoder_layer, _LAYER_OPS, True),
}


@functools.cache
def replacement_for(stock: Any) -> Replacement | None:
    if own := next(filter(None, (r.replacement(stock) for r in rules_of_class(stock))), None):
        return own
    found = _TORCHS.get(stock.forward)
    is_computed = hasattr(stock, "weight") or hasattr(stock, "bias")
    has_parameters = stock.__getattr__ is Module.__getattr__ and not is_computed
    if found and has_parameters:
        found = found._replace(forward=_ON_PARAMETERS.get(found.forward, found.forward))
    if not issubclass(stock, torch.nn.Linear):
        return found
    if found is None and computes_product(stock):
        found = Replacement(_respelled_linear(stock), "linear")
    if found and has_parameters and stock.__call__ is Module.__call__:
        LINEAR_CLASSES[stock] = False
    return found


def is_parametrized(module: Module) -> bool:
    """Then each read of the weight computes it, and a second read may give another."""
    return "parametrizations" in module._modules


def _respelled_linear(stock: type[Module]) -> Forward:
    """It may add the bias after the product, which under autocast gives another dtype."""

    def forward(self: Any, x: Tensor) -> Any:
        is_left = torch_serves("linear", x) or is_parametrized(self)
        if is_left or (is_plain(x) and autocast_dtype(x.device.type)):
            return stock.forward(self, x)
        out = call_if("linear", _fits_plain, None, x, self.weight, self.bias)
        return stock.forward(self, x) if out is None else out

    return forward


@layer_check
def _fits_plain(_: None, x: Any, weight: Any, bias: Any) -> bool:
    return fits_linear(x, weight, bias)
