"""Saving and loading quantized models, through transformers' registry of quantizers.

A checkpoint holds each weight as GGUF's bytes under its usual key, and its config names each
layer's format. Those bytes never have the float weight's shape, so transformers alone refuses them.
"""

import copy
from typing import Any

import torch
from torch.nn import Module, Parameter
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kernel_loader._patching.patch import patch
from kernel_loader._patching.quantizing.layers import (
    layers_by_weight,
    matrix_of,
    to_blocks,
    to_floats,
)
from kernel_loader._stored import stored
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight, check_width, format_named
from kernel_loader.nn._blocks import BlockLayer

_METHOD: Any = "kernel_loader"  # the name that checkpoints hold
_FLOAT_TIES = "_kernel_loader_float_ties"


@register_quantization_config(_METHOD)
@stored
class BlockConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """`formats` maps the name of each quantized layer to its format."""

    def __init__(self, formats: dict[str, str], **others: Any) -> None:
        self.quant_method = _METHOD
        self.formats = {name: format_named(format, FORMATS) for name, format in formats.items()}


@register_quantizer(_METHOD)
@stored
class BlockQuantizer(HfQuantizer):  # type: ignore[misc]
    quantization_config: Any

    def validate_environment(self, *args: Any, **others: Any) -> None:
        if not self.pre_quantized:
            raise ValueError("this checkpoint is in floats; load it, and then call quantize(model)")

    def update_attn_implementation(self, config: Any) -> Any:
        self._attention = config._attn_implementation
        return config

    def _process_model_before_weight_loading(self, model: Any, **others: Any) -> None:
        """Each float weight gives way to one of bytes, which transformers then loads and ties."""
        layers, prefix = dict(model.named_modules(remove_duplicate=False)), model.base_model_prefix
        self._expected: dict[Module, tuple[str, str, torch.dtype]] = {}
        for name, format in self.quantization_config.formats.items():
            # The checkpoint may come from a class with another head, or with none.
            places = (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}")
            layer = next((layers[place] for place in places if place in layers), None)
            if layer is None or layer in self._expected:
                continue
            (outputs, inputs), (values, size, *_) = matrix_of(layer).shape, FORMATS[format]
            check_width(name, inputs, format)
            self._expected[layer] = name, format, layer.weight.dtype
            blocks = torch.empty(outputs, inputs // values * size, dtype=torch.uint8, device="meta")
            layer.weight = Parameter(blocks, requires_grad=False)
            # Missing blocks are reported below. A bias or a scale may still need initialising.
            layer._is_hf_initialized = len([*layer.parameters(), *layer.buffers()]) == 1

    def _process_model_after_weight_loading(self, model: Any, **others: Any) -> Any:
        expected, self._expected = self._expected, {}
        for group in layers_by_weight(model):
            if found := [expected[layer] for layer in group if layer in expected]:
                _swap_loaded(group, *found[0])
        mark_quantized(model)
        patch(model)
        if self._attention is not None:
            model.set_attn_implementation(self._attention)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        formats = formats_of(model)
        model.config.quantization_config = self.quantization_config = BlockConfig(formats)
        state = model.state_dict()
        for name in formats:
            del state[f"{name}.weight_format"]
        for copied, source in model.all_tied_weights_keys.items():
            if copied.removesuffix(".weight") in formats and source in state:
                del state[copied]
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        to_floats(model)
        for part in model.modules():
            if _FLOAT_TIES in vars(part):
                part._tied_weights_keys = vars(part).pop(_FLOAT_TIES)
        self.remove_quantization_config(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def formats_of(model: Module) -> dict[str, str]:
    layers = model.named_modules(remove_duplicate=False)
    return {name: layer.format for name, layer in layers if isinstance(layer, BlockLayer)}


def mark_quantized(model: Any) -> None:
    """Leave the model as `from_pretrained` leaves a quantized one."""
    if not (formats := formats_of(model)):
        return
    _give_own_config(model)
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            _keep_ties_resolvable(part)
    model.config.quantization_config = BlockConfig(formats)
    model.hf_quantizer = BlockQuantizer(model.config.quantization_config)
    model.is_quantized, model.quantization_method = True, _METHOD
    model._weight_conversions = []  # an older layout may split or transpose, which blocks cannot


def _give_own_config(model: Any) -> None:
    """Another model may share the config, and must not seem quantized."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copies.get(id(value), value)


def _keep_ties_resolvable(model: Any) -> None:
    """`tie_weights` may match patterns against parameters, and a quantized weight is not one."""
    try:
        model.get_expanded_tied_weights_keys()
    except ValueError:
        vars(model).setdefault(_FLOAT_TIES, model._tied_weights_keys)
        floats = dict(model.named_parameters(remove_duplicate=False))
        ties = model.all_tied_weights_keys.items()
        model._tied_weights_keys = {copied: source for copied, source in ties if copied in floats}


def _swap_loaded(group: list[Any], name: str, format: str, dtype: torch.dtype) -> None:
    blocks = group[0].weight
    if blocks.is_meta or any("_hf_hook" in vars(layer) for layer in group):
        raise ValueError("device_map must put the whole of a quantized model on one device")
    if not getattr(blocks, "_is_hf_initialized", False):
        raise ValueError(f"the checkpoint has no {format} blocks that fit {name}.weight")
    try:
        with torch.inference_mode(False):
            weight = QuantizedWeight.from_gguf(blocks.detach(), format)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the checkpoint's {name}.weight is damaged: {error}") from None
    to_blocks(group, weight, dtype)
