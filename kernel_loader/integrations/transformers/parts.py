"""The ways into attention, batching, experts and the loss, each imported at its first use.

A part that does not fit the installed transformers says so once, and leaves the stock code to run.
"""

import contextlib

from torch.nn import Module

from kernel_loader.integrations.transformers.attention import switch
from kernel_loader.integrations.transformers.attention.coverage import attention_status
from kernel_loader.integrations.transformers.attention.switch import restore_attention
from kernel_loader.integrations.transformers.configs import EXPERTS, withdraw_choice
from kernel_loader.integrations.transformers.experts import llama4
from kernel_loader.integrations.transformers.model_class import FUSED_LOSS, unwrap_class_if_idle
from kernel_loader.integrations.transformers.probing import steps_aside
from kernel_loader.nn._stacks import Stack

__all__ = [
    "attention_status",
    "experts_status",
    "fuse_loss",
    "loss_status",
    "register",
    "restore_attention",
    "restore_experts",
    "stacks_of",
    "switch_attention",
    "switch_experts",
    "unfuse_loss",
    "why_experts_stay_floats",
]

_DOES_NOT_FIT = "it does not fit this release of transformers"


def register() -> None:
    """Make `attn_implementation="kernel_loader"` available to every model."""
    if _register_attention():
        with steps_aside('continuous batching needs another attention than "kernel_loader"'):
            from kernel_loader.integrations.transformers.batching import admission

            admission.admit_to_continuous_batching()
    with contextlib.suppress(ImportError):  # only a model that has experts is told
        from kernel_loader.integrations.transformers.experts.switch import register_experts

        register_experts()  # for a patched model that is unpickled


def switch_attention(model: Module) -> None:
    if _register_attention():
        switch.switch_attention(model)


def switch_experts(model: Module) -> None:
    if any(map(_may_be_experts, model.modules())):
        with steps_aside("mixture-of-experts layers keep transformers' own code"):
            from kernel_loader.integrations.transformers.experts import switch

            switch.switch_experts(model)


def restore_experts(model: Module) -> None:
    withdraw_choice(model, EXPERTS)
    with contextlib.suppress(ImportError):
        from kernel_loader.integrations.transformers.experts.switch import forget_former_experts

        forget_former_experts(model)


def experts_status(layer: Module) -> str | None:
    """The ops that a layer of experts runs on, or why it is left alone. None for other layers."""
    if isinstance(layer, llama4.QuantizedLlama4Experts):
        return f"grouped_linear, in {layer._formats()}"
    if not _may_be_experts(layer):
        return None
    try:
        from kernel_loader.integrations.transformers.experts import switch
    except ImportError:
        return f"left alone: {_DOES_NOT_FIT}"
    return switch.experts_status(layer)


def stacks_of(layer: Module) -> dict[str, Stack]:
    if _may_be_experts(layer):
        with steps_aside("mixture-of-experts layers stay in floats"):
            from kernel_loader.integrations.transformers.experts import quantized

            return quantized.stacks_of(layer)
    return llama4.stacks_of(layer)


def why_experts_stay_floats(layer: Module) -> str | None:
    if not (_may_be_experts(layer) and stacks_of(layer)):
        return None
    from kernel_loader.integrations.transformers.experts.quantized import why_not_stacked

    return why_not_stacked(layer)


def fuse_loss(model: Module) -> None:
    with steps_aside("the loss is not fused, so training holds the logits"):
        from kernel_loader.integrations.transformers.loss import fuse

        fuse.fuse_loss(model)


def unfuse_loss(model: Module) -> None:
    for module in model.modules():
        vars(module).pop(FUSED_LOSS, None)  # a wrapper that keeps our `forward` gets the stock one
        unwrap_class_if_idle(module)


def loss_status(model: Module) -> str | None:
    if not any(FUSED_LOSS in vars(module) for module in model.modules()):
        return None
    try:
        from kernel_loader.integrations.transformers.loss import fuse
    except ImportError:
        return f"not fused: {_DOES_NOT_FIT}"
    return fuse.loss_status(model)


def _register_attention() -> bool:
    with steps_aside(switch.UNSERVED):
        from kernel_loader.integrations.transformers.attention.choice import register_attention

        return register_attention()
    return False


def _may_be_experts(layer: Module) -> bool:
    return "config" in vars(layer) and hasattr(layer, "_apply_gate")
