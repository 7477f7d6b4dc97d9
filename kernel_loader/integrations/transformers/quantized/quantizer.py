"""Loading quantized models, through transformers' registry of quantizers."""

import copy
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kernel_loader._patching.patch import patch
from kernel_loader._patching.quantizing.checkpoints import METHOD, Loading, checked_formats
from kernel_loader._patching.quantizing.layers import formats_of, to_floats
from kernel_loader._stored import stored
from kernel_loader.integrations.transformers.probing import require
from kernel_loader.nn._blocks import BlockLayer

require(
    "transformers.quantizers:HfQuantizer._process_model_before_weight_loading",
    "transformers.quantizers:HfQuantizer._process_model_after_weight_loading",
    "transformers.quantizers:HfQuantizer.remove_quantization_config",
)

_FLOAT_TIES = "_kernel_loader_float_ties"  # where a pickle of 0.1.0 has the model's own ties
# peft turns checkpointing on only for methods that it lists, and this mark does nothing else.
_PEFT_MARK = "hqq_quantized"


@stored
@register_quantization_config(METHOD)
class BlockConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """`formats` maps the name of each quantized layer to its format."""

    def __init__(self, formats: dict[str, str], **others: Any) -> None:
        self.quant_method, self.formats = METHOD, checked_formats(formats)


@stored
@register_quantizer(METHOD)
class BlockQuantizer(HfQuantizer):  # type: ignore[misc]
    quantization_config: Any
    _attention = None

    def validate_environment(self, *args: Any, **others: Any) -> None:
        if not self.pre_quantized:
            raise ValueError("this checkpoint is in floats; load it, and then call quantize(model)")

    def update_attn_implementation(self, config: Any, *args: Any, **others: Any) -> Any:
        self._attention = config._attn_implementation
        return config

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **others: Any) -> None:
        self._loading = Loading(model, self.quantization_config.formats, model.base_model_prefix)
        for layer in self._loading.expected:
            # Missing blocks are reported later. A bias or a scale may still need initialising.
            layer._is_hf_initialized = len([*layer.parameters(), *layer.buffers()]) == 1

    def _process_model_after_weight_loading(self, model: Any, *args: Any, **others: Any) -> Any:
        self.__dict__.pop("_loading").finish(lambda p: getattr(p, "_is_hf_initialized", False))
        mark_quantized(model)
        patch(model)
        if self._attention is not None:
            model.set_attn_implementation(self._attention)
        return model

    def dequantize(self, model: Any, dtype: Any = None, *args: Any, **others: Any) -> Any:
        to_floats(model)
        for part in model.modules():
            if _FLOAT_TIES in vars(part):
                part._tied_weights_keys = vars(part).pop(_FLOAT_TIES)
            if isinstance(vars(part).get("hf_quantizer"), BlockQuantizer):
                vars(part).pop(_PEFT_MARK, None)
                self.remove_quantization_config(part)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self, *args: Any, **others: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def mark_quantized(model: Any) -> None:
    """Leave the model as `from_pretrained` leaves a quantized one."""
    if not (formats := formats_of(model)):
        return
    _give_own_config(model)
    for layer in model.modules():
        if isinstance(layer, BlockLayer):  # or transformers would take it for new, and draw it
            vars(layer)["_is_hf_initialized"] = True
    model.config.quantization_config = BlockConfig(formats)
    model.hf_quantizer = BlockQuantizer(model.config.quantization_config)
    model.is_quantized, model.quantization_method = True, METHOD
    setattr(model, _PEFT_MARK, True)


def _give_own_config(model: Any) -> None:
    """Another model may share the config, and must not seem quantized."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copies.get(id(value), value)
