"""Loading quantized models, through transformers' registry of quantizers."""

import copy
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kernel_loader._patching.patch import patch
from kernel_loader._patching.quantizing.checkpoints import (
    METHOD,
    Loading,
    check_config,
    config_fields,
)
from kernel_loader._patching.quantizing.layers import formats_of, to_floats
from kernel_loader._patching.quantizing.quantize import quantize
from kernel_loader._stored import stored
from kernel_loader.integrations.transformers.probing import require
from kernel_loader.integrations.transformers.quantized.wide_layers import (
    widen_before_loading,
    widen_inputs,
)
from kernel_loader.nn._blocks import BlockLayer

require(
    "transformers.quantizers:HfQuantizer._process_model_before_weight_loading",
    "transformers.quantizers:HfQuantizer._process_model_after_weight_loading",
    "transformers.quantizers:HfQuantizer.remove_quantization_config",
    "transformers:PreTrainedModel._get_dtype_plan",
)

_FLOAT_TIES = "_kernel_loader_float_ties"  # where a pickle of 0.1.0 has the model's own ties
# peft turns checkpointing on only for methods that it lists, and this mark does nothing else.
_PEFT_MARK = "hqq_quantized"


@stored
@register_quantization_config(METHOD)
class BlockConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, formats: dict[str, str] | None = None, **others: Any) -> None:
        self.__dict__.update(quant_method=METHOD, **config_fields(formats, **others))


@stored
@register_quantizer(METHOD)
class BlockQuantizer(HfQuantizer):  # type: ignore[misc]
    quantization_config: Any
    _attention = None

    def validate_environment(self, *args: Any, **others: Any) -> None:
        check_config(self.quantization_config, self.pre_quantized)

    def update_attn_implementation(self, config: Any, *args: Any, **others: Any) -> Any:
        self._attention = config._attn_implementation
        return config

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **others: Any) -> None:
        widen_before_loading(model)
        if not self.pre_quantized:
            files = others.get("checkpoint_files") or ()
            self._source = _on_load().Source(model, files, self.quantization_config)
            return
        self._loading = Loading(model, self.quantization_config.formats, model.base_model_prefix)
        for layer in self._loading.expected:
            # Missing blocks are reported later. A bias or a scale may still need initialising.
            layer._is_hf_initialized = len([*layer.parameters(), *layer.buffers()]) == 1

    def _loading_floats(self) -> Any:
        """Made when first needed, which is after transformers has left the meta device."""
        if "_loading" not in vars(self):
            self._loading = self._source.loading()
        return self._loading

    def param_needs_quantization(self, model: Any, param_name: str, **others: Any) -> bool:
        return not self.pre_quantized and param_name in self._loading_floats().awaited

    def param_element_size(self, model: Any, param_name: str, param: Any) -> Any:
        if self.param_needs_quantization(model, param_name):
            return self._loading_floats().bytes_per_value(param_name)
        return param.element_size()

    def get_weight_conversions(self) -> Any:
        if self.pre_quantized:
            return []
        from kernel_loader.integrations.transformers.experts import mxfp4

        return mxfp4.converters(self._loading_floats)

    def get_quantize_ops(self) -> Any:
        return _on_load().Encode(self._loading_floats())

    def _process_model_after_weight_loading(self, model: Any, *args: Any, **others: Any) -> Any:
        if loading := self.__dict__.pop("_loading", None):
            loading.finish(lambda p: getattr(p, "_is_hf_initialized", False))
        if self.pre_quantized:
            mark_quantized(model)
            patch(model)
        else:
            del self._source
            self.remove_quantization_config(model)  # there may be nothing to quantize
            quantize(model, self.quantization_config.format, skip=self.quantization_config.skip)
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


def _on_load() -> Any:
    """A release that breaks it must still load quantized checkpoints."""
    from kernel_loader.integrations.transformers.quantized import on_load

    return on_load


def mark_quantized(model: Any) -> None:
    """Leave the model as `from_pretrained` leaves a quantized one."""
    if not (formats := formats_of(model)):
        return
    _give_own_config(model)
    widen_inputs(model)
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
