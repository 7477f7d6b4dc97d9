"""The next-token loss of a patched model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from kernel_loader._dispatch.ops import kernel
from kernel_loader._stored import stored
from kernel_loader.integrations.transformers.probing import require
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain, layer_check

require("transformers:PreTrainedModel.loss_function")


def switch_loss(model: Module) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and _has_stock_causal_loss(module):
            module.loss_function = causal_lm_loss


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


def _has_stock_causal_loss(model: Any) -> bool:
    kind = getattr(model, "loss_type", None)
    overridden = type(model).loss_function is not PreTrainedModel.loss_function
    if overridden or hasattr(model, "_loss_function"):
        return False
    return LOSS_MAPPING.get(kind, ForCausalLMLoss) is ForCausalLMLoss
