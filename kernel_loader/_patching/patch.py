"""`patch` and `unpatch`."""

from typing import Any, TypeVar

from torch.nn import Module
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from kernel_loader._patching.classes import (
    patch_layer,
    unpatch_layer,
)
from kernel_loader._patching.replacements import causal_lm_loss
from kernel_loader.integrations.transformers.parts import (
    fuse_loss,
    register,
    restore_attention,
    restore_experts,
    switch_attention,
    switch_experts,
    unfuse_loss,
)

Model = TypeVar("Model")


def patch(model: Model, *, fused_loss: bool = False) -> Model:
    """Run a model, or a pipeline's, on the loader's kernels. `describe` tells what that covers.

    Changes it in place and returns it. Layers that are not recognised are left alone. With
    `fused_loss`, a training step never holds the logits, and returns None for them.
    """
    root = module_of(model)
    if not isinstance(fused_loss, bool):
        raise TypeError(f"fused_loss must be True or False, not {type(fused_loss).__name__}")
    register()
    for module in root.modules():
        patch_layer(module)
        if isinstance(module, PreTrainedModel) and _has_stock_causal_loss(module):
            module.loss_function = causal_lm_loss
    switch_attention(root)
    switch_experts(root)
    if fused_loss:
        fuse_loss(root)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model. Quantized layers stay as they are."""
    root = module_of(model)
    unfuse_loss(root)
    for module in root.modules():
        unpatch_layer(module)
        state = vars(module)
        if state.get("_loss_function") is causal_lm_loss:
            del state["_loss_function"]
    restore_experts(root)
    restore_attention(root)
    return model


def module_of(model: object) -> Module:
    root = model if isinstance(model, Module) else getattr(model, "model", None)
    if not isinstance(root, Module):
        kind = type(model).__name__
        raise TypeError(f"model must be a torch.nn.Module or a pipeline, not {kind}")
    return root


def _has_stock_causal_loss(model: Any) -> bool:
    kind = getattr(model, "loss_type", None)
    overridden = type(model).loss_function is not PreTrainedModel.loss_function
    if overridden or hasattr(model, "_loss_function"):
        return False
    return LOSS_MAPPING.get(kind, ForCausalLMLoss) is ForCausalLMLoss
