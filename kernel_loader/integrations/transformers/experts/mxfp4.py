"""Loading gpt-oss's checkpoints with their experts in the blocks that they come in."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils
from transformers.core_model_loading import ConversionOps, WeightConverter

from kernel_loader._patching.quantizing.checkpoints import is_ours
from kernel_loader._patching.quantizing.on_load import LoadingFloats
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.integrations.transformers.probing import require

_FORMAT = "mxfp4"


@functools.cache
def admit_checkpoints() -> None:
    """transformers refuses our `quantization_config` for a checkpoint that has another."""
    require("transformers.modeling_utils:get_hf_quantizer")
    stock = vars(modeling_utils)["get_hf_quantizer"]

    @functools.wraps(stock)
    def get_hf_quantizer(*args: Any, **keywords: Any) -> Any:
        if len(args) >= 2 and is_ours(args[1]):
            own = getattr(args[0], "quantization_config", None)
            if isinstance(own, Mapping) and own.get("quant_method") == _FORMAT:
                del args[0].quantization_config  # of `from_pretrained`'s copy of the config
        return stock(*args, **keywords)

    vars(modeling_utils)["get_hf_quantizer"] = get_hf_quantizer


def converters(loading: Callable[[], LoadingFloats]) -> list[Any]:
    return [
        WeightConverter([f"{name}_blocks", f"{name}_scales"], name, [_Repack(loading)])
        for name in ("gate_up_proj", "down_proj")
    ]


class _Repack(ConversionOps):  # type: ignore[misc]
    def __init__(self, loading: Callable[[], LoadingFloats]) -> None:
        self._loading = loading

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Repack":
        return self

    def convert(self, input_dict: dict[str, Any], *args: Any, **others: Any) -> dict[str, Any]:
        key, loading = others["full_layer_name"], self._loading()
        name = key.rpartition(".")[2]
        codes, scales = (input_dict[f"{name}_{part}"][0] for part in ("blocks", "scales"))
        blocks = _as_in_gguf(codes.to(torch.uint8), scales.to(torch.uint8))
        if key in loading.awaited:
            layer, outline, *_ = loading.awaited[key]
            loading.expected[layer] = key, _FORMAT, outline.dtype
            if codes.shape[:3] == (len(outline), outline.shape[2], outline.shape[1] // 32):
                return {key: blocks}
            raise ValueError(f"{key}_blocks has shape {tuple(codes.shape)}, unlike the config's")
        values = QuantizedWeight.from_gguf(blocks, _FORMAT).dequantize()
        dtype = others["model"].get_parameter(key).dtype
        return {key: values.to(dtype).unflatten(0, codes.shape[:2]).mT.contiguous()}


def _as_in_gguf(codes: Tensor, scales: Tensor) -> Tensor:
    """Here a byte holds two neighbours, and in GGUF one value from each half of the block."""
    blocks = codes.new_empty((*scales.shape, 17))
    blocks[..., 0] = scales
    for given, made in zip(codes, blocks, strict=True):  # by expert, which bounds the memory
        first, second = given.chunk(2, -1)
        made[..., 1::2] = first & 0x0F | second << 4
        made[..., 2::2] = first >> 4 | second & 0xF0
    return blocks.flatten(0, 1).flatten(1)
