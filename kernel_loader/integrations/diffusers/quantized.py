"""Quantizing, saving and loading the models of diffusers."""

import copy
import functools
from typing import Any

from diffusers.configuration_utils import FrozenDict
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch.nn import Module, Parameter

from kernel_loader._patching.libraries import outermost
from kernel_loader._patching.patch import patch
from kernel_loader._patching.quantizing.checkpoints import (
    METHOD,
    Loading,
    check_config,
    check_no_other_quantizer,
    checkpoint_of,
    config_fields,
    needs_our_save,
    replaced,
)
from kernel_loader._patching.quantizing.layers import formats_of, to_floats
from kernel_loader._patching.quantizing.on_load import LoadingFloats
from kernel_loader._patching.quantizing.quantize import quantize
from kernel_loader._patching.quantizing.rules import QuantizingRules
from kernel_loader._stored import stored

_KEY = "quantization_config"


class _Method(str):
    """diffusers takes the method's name for a member of its enum."""

    value = METHOD


@stored
class DiffusersBlockConfig(QuantizationConfigMixin):  # type: ignore[misc]
    quant_method: Any = _Method(METHOD)

    def __init__(self, formats: dict[str, str] | None = None, **others: Any) -> None:
        self.__dict__.update(config_fields(formats, **others))

    def to_dict(self) -> dict[str, Any]:
        return {**copy.deepcopy(vars(self)), "quant_method": METHOD}

    to_diff_dict = to_dict


@stored
class DiffusersBlockQuantizer(DiffusersQuantizer):  # type: ignore[misc]
    quantization_config: Any
    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True
    _model: Module  # the one that is being saved
    _loading: Any

    @property
    def supports_parallel_loading(self) -> bool:
        return bool(self.pre_quantized)

    def validate_environment(self, *args: Any, **others: Any) -> None:
        check_config(self.quantization_config, self.pre_quantized)

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **others: Any) -> None:
        config = self.quantization_config
        if self.pre_quantized:
            self._loading = Loading(model, config.formats)
        else:
            self._loading = LoadingFloats(model, config.format, config.skip, lambda key: None)

    def check_if_quantized_param(
        self, model: Any, value: Any, name: str, *args: Any, **others: Any
    ) -> bool:
        return not self.pre_quantized and name in self._loading.awaited

    def create_quantized_param(
        self, model: Any, value: Any, name: str, device: Any, *args: Any, **others: Any
    ) -> None:
        layer, outline, *_ = self._loading.awaited[name]
        outline.data = outline.data.to(value.dtype)  # diffusers keeps some layers in float32
        layer.weight = Parameter(self._loading.converted(name, value.to(device)), False)

    def _process_model_after_weight_loading(self, model: Any, *args: Any, **others: Any) -> Any:
        self.__dict__.pop("_loading").finish(lambda blocks: not blocks.is_meta)
        model.is_quantized = False  # which would make `to` refuse a dtype
        if self.pre_quantized:
            return patch(model)
        quantize(model, self.quantization_config.format, skip=self.quantization_config.skip)
        model._internal_dict = _config_of(model)
        return model

    def get_state_dict_and_metadata(self, state_dict: Any, *args: Any, **others: Any) -> Any:
        return checkpoint_of(self._model, state_dict)[0], {}

    def dequantize(self, model: Any, *args: Any, **others: Any) -> Any:
        to_floats(model)
        for name in ("hf_quantizer", "quantization_method"):
            vars(model).pop(name, None)
        model._internal_dict = _config_of(model)
        return model


def _quantizer_of(model: Module) -> DiffusersBlockQuantizer:
    return DiffusersBlockQuantizer(DiffusersBlockConfig(formats_of(model)))


def _config_of(model: Any) -> Any:
    """With the formats that its layers have now."""
    config = {name: value for name, value in model.config.items() if name != _KEY}
    if formats := formats_of(model):
        config[_KEY] = DiffusersBlockConfig(formats).to_dict()
    return FrozenDict(config)


def _wrap_save_pretrained() -> None:
    """A model of which only a part was quantized has no quantizer, so a hook would not do."""
    stock = ModelMixin.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **keywords: Any) -> Any:
        if not needs_our_save(self, vars(self).get("_internal_dict", {}).get(_KEY)):
            return stock(self, *args, **keywords)
        quantizer = _quantizer_of(self)
        quantizer._model = self
        with replaced(self, hf_quantizer=quantizer, _internal_dict=_config_of(self)):
            return stock(self, *args, **keywords)

    ModelMixin.save_pretrained = save_pretrained


class _Rules(QuantizingRules):
    def check(self, model: Module) -> None:
        check_no_other_quantizer(outermost(model, ModelMixin))

    def mark(self, model: Module) -> None:
        for part in filter(formats_of, outermost(model, ModelMixin)):
            vars(part)["hf_quantizer"] = _quantizer_of(part)  # for `dequantize`


RULES = _Rules()
AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = DiffusersBlockConfig
AUTO_QUANTIZER_MAPPING[METHOD] = DiffusersBlockQuantizer
_wrap_save_pretrained()
