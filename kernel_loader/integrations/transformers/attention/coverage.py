"""Which models do not get our attention, and telling the user so, once."""

from collections.abc import Iterator
from typing import Any

from torch.compiler import is_compiling
from torch.nn import Module
from transformers import PreTrainedModel

from kernel_loader._stored import stored
from kernel_loader.integrations.transformers.attention.code import layer_calls_interface
from kernel_loader.integrations.transformers.attention.families import (
    OWN_ATTENTION,
    takes_sdpa_masks,
    warn_unserved,
)
from kernel_loader.integrations.transformers.configs import NAME


def refusal(config: Any) -> str | None:
    """Why a model that could call our attention has to keep its own."""
    if getattr(config, "output_attentions", False):
        return "are set to output_attentions=True, and only eager attention has weights"
    sparse = "indexed_attention" in (getattr(config, "layer_types", None) or ())
    if sparse and config.model_type.startswith("minimax_m3"):
        return 'drop their mask unless the attention is named "eager" or "sdpa"'
    return None


def attention_status(layer: Module) -> str | None:
    """What an attention layer runs on, or why it is left alone. None for other layers."""
    if not layer_calls_interface(layer):
        return None
    if _is_served(layer):
        return "flash_attention"
    config = getattr(layer, "config", None)
    name, reason = getattr(config, "_attn_implementation", None), refusal(config)
    return f'attention left alone, on "{name}"' + (f": the models {reason}" if reason else "")


def tell_if_unserved(model: Module) -> None:
    """One warning names all the parts that have attention layers and call ours in none."""
    for module in model.modules():
        hooks = module._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is _tell_at_call]:
            hooks.pop(key, None)
    parts = [part for part in model.modules() if part is model or _is_model(part)]
    unserved = [
        part
        for part in parts
        if any(map(_is_attention, _own_layers(part)))
        and not any(map(_is_served, _own_layers(part)))
    ]
    if any(map(_is_served, model.modules())) or not _is_model(model):
        reasons = {f"the layers of {type(p).__name__}": _reason(p, model) for p in unserved}
    else:
        unserved = unserved or [model]
        reasons = {f"the models of {_family(model).__name__}": _reason(unserved[0], model)}
    if reasons:
        warn_unserved(_family(unserved[0]), reasons)


def tell_at_first_call(model: Module) -> None:
    """For a model that is still being built, and has no layers to look at."""
    if _tell_at_call not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_tell_at_call)


@stored
def _tell_at_call(model: Any, _: object) -> None:
    if is_compiling():
        takes_sdpa_masks(type(model.config))  # it warns of what the class alone shows
    else:
        tell_if_unserved(model)


def _reason(part: Any, whole: Any) -> str:
    for model in (part, whole):
        if _is_model(model) and (reason := refusal(model.config)):
            return reason
    layers = list(_own_layers(part))
    if any(layer_calls_interface(layer) for layer in layers):
        return "cannot be switched to another attention"
    return OWN_ATTENTION if any(map(_is_attention, layers)) else "have no attention layers"


def _family(part: Any) -> type:
    return type(part.config if _is_model(part) else part)


def _own_layers(module: Module) -> Iterator[Module]:
    """Without those of the models inside it."""
    yield module
    for child in module.children():
        if not _is_model(child):
            yield from _own_layers(child)


def _is_model(module: Module) -> bool:
    return isinstance(module, PreTrainedModel)


def _is_attention(layer: Module) -> bool:
    named = "Attention" in type(layer).__name__ and not _is_model(layer)
    return named or layer_calls_interface(layer)


def _is_served(layer: Module) -> bool:
    name = getattr(getattr(layer, "config", None), "_attn_implementation", None)
    return name == NAME and layer_calls_interface(layer)
