"""What patched layers run. A call that ours would not treat alike goes to the stock code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.pytorch_utils import Conv1D

from kernel_loader import nn
from kernel_loader._dispatch.ops import call_if, kernel
from kernel_loader._patching import blocks, formulas, norms
from kernel_loader._patching.activations import activation_forward
from kernel_loader._patching.norms import is_parametrized
from kernel_loader._patching.products import LINEAR_CLASSES
from kernel_loader._stored import stored
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.integrations.transformers.layers.attention import attention_forward
from kernel_loader.integrations.transformers.layers.rotary import tables_forward
from kernel_loader.nn._fit import NARROW_DTYPES, fits_linear, is_plain, layer_check
from kernel_loader.nn._torch_serves import torch_serves

Forward = Callable[..., Any]

LINEAR_CLASSES[Conv1D] = True


class Replacement(NamedTuple):
    forward: Forward
    ops: str  # for `describe`
    takes_any: bool = False  # else it takes one tensor, by place


@functools.cache
def replacement_for(stock: Any) -> Replacement | None:
    """For this very class's `forward`; a subclass may mean something else."""
    known: dict[type, tuple[Forward, str]] = {
        torch.nn.Linear: (nn.Linear.forward, "linear"),
        torch.nn.LayerNorm: (nn.LayerNorm.forward, "layer_norm"),
        torch.nn.RMSNorm: (nn.RMSNorm.forward, "rms_norm"),
        Conv1D: (_transposed_linear, "linear"),
    }
    if found := known.get(stock) or activation_forward(stock):
        return Replacement(*found)
    if formulas.is_linear(stock):
        return Replacement(_falcon_linear(stock), "linear")
    if norm := formulas.rms_formula(stock):
        return Replacement(norms.rms_norm(stock, norm), "rms_norm")
    if eps_name := formulas.layer_norm_eps(stock):
        return Replacement(norms.layer_norm(stock, eps_name), "layer_norm")
    if gated_norm := formulas.gated_norm_formula(stock):
        return Replacement(norms.gated_norm(stock, gated_norm), "rms_norm, silu_and_mul", True)
    if gated := formulas.gated_formula(stock):
        return Replacement(blocks.gated_mlp(stock, gated), "linear, silu_and_mul, gelu_and_mul")
    if names := formulas.chain_names(stock):
        return Replacement(blocks.chain(stock, names), "linear")
    if formulas.is_normed_sum(stock):
        return Replacement(blocks.normed_sum(stock), "linear", True)
    if (defaults := formulas.decoder_defaults(stock)) is not None:
        return Replacement(blocks.decoder_layer(stock, defaults), "add_rms_norm", True)
    if formulas.repeats_angles(stock):
        return Replacement(tables_forward(stock), "its own code, for rotary_embedding", True)
    attention = attention_forward(stock)
    return attention and Replacement(*attention, True)


@stored
def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """transformers' next-token loss, with no float32 copy of the logits."""
    given = labels if shift_labels is None else shift_labels
    if not _fits_loss(logits, given, vocab_size, ignore_index):
        stock: Tensor = ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others
        )
        return stock
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss: Tensor = kernel("cross_entropy")(
        logits.view(-1, vocab_size),
        shift_labels.reshape(-1).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    if num_items_in_batch is not None:
        loss = loss / num_items_in_batch
    return loss


@layer_check
def _fits_loss(logits: Any, labels: Any, vocab_size: Any, ignore_index: Any) -> bool:
    if not (is_plain(logits) and logits.dtype in NARROW_DTYPES and logits.is_contiguous()):
        return False
    if not (is_plain(labels) and labels.dtype is torch.int64 and labels.dim() > 0):
        return False
    if type(vocab_size) is not int or type(ignore_index) is not int:
        return False
    elements: int = logits.numel()
    expected: int = labels.numel() * vocab_size
    return elements > 0 and elements == expected


def _transposed_linear(self: Any, x: Tensor) -> Any:
    if torch_serves("linear", x) or is_parametrized(self):
        return Conv1D.forward(self, x)
    if is_plain(weight := self.weight) and weight.dim() == 2:
        out = call_if("linear", _fits_transposed, self.nf, x, weight.t(), self.bias)
        if out is not None:
            return out
    return Conv1D.forward(self, x)


@layer_check
def _fits_transposed(outputs: Any, x: Any, weight: Tensor, bias: Any) -> bool:
    """The stock code views x as a matrix, and always adds a bias."""
    if bias is None or not fits_linear(x, weight, bias):
        return False
    return bool(x.is_contiguous() and x.numel() > 0 and weight.shape[0] == outputs)


def _falcon_linear(stock: type[Module]) -> Forward:
    """It adds the bias after the product, which under autocast gives another dtype."""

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
