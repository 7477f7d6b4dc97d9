"""`from_gguf`."""

import importlib.util
import os
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Parameter
from transformers import AutoModelForCausalLM, PreTrainedModel

from kernel_loader._patching.patch import patch
from kernel_loader._patching.quantizing.layers import NOT_QUANTIZED, to_blocks
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.integrations.transformers.gguf.config import (
    check_supported,
    config_of,
    divide_frequencies,
)
from kernel_loader.integrations.transformers.quantized.quantizer import mark_quantized

if TYPE_CHECKING:
    from kernel_loader.integrations.transformers.gguf.file import GgufFile

_FLOATS = ("f32", "f16", "bf16")
_EMBEDDING, _HEAD, _FREQUENCIES = "token_embd.weight", "output.weight", "rope_freqs.weight"


def from_gguf(path: str | os.PathLike[str]) -> PreTrainedModel:
    """Load a Llama, Qwen2 or Qwen3 file as a patched model, whose weights stay in their blocks."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    if not os.path.isfile(path := os.fspath(path)):
        raise FileNotFoundError(f"path is {path!r}, which is not a file")
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("from_gguf needs the gguf package; run: pip install gguf")
    from kernel_loader.integrations.transformers.gguf.file import GgufFile

    try:
        with torch.device("cpu"), torch.inference_mode(False):
            file = GgufFile(path)
            model = _empty_model(file)
            unpacked = _fill(model, file)
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error
    if unpacked:
        warnings.warn(
            f"{path} has weights in {', '.join(sorted(unpacked))}, for which there is no kernel; "
            "they were unpacked to float32",
            stacklevel=2,
        )
    model.name_or_path = model.config.name_or_path = path
    mark_quantized(model)
    patched: PreTrainedModel = patch(model.eval())
    return patched


def _empty_model(file: "GgufFile") -> Any:
    check_supported(file.metadata)
    if _EMBEDDING not in file.shapes:
        raise ValueError(f"it has no tensor {_EMBEDDING}")
    try:
        config = config_of(file.metadata, file.shapes, file.shapes[_EMBEDDING][0])
        if _FREQUENCIES in file.shapes:
            divide_frequencies(config, file.floats(_FREQUENCIES))
        with torch.device("meta"):
            model: Any = AutoModelForCausalLM.from_config(config, dtype=file.dtype)
    except ValueError:
        raise
    except Exception as error:  # configs and layers refuse bad sizes with errors of many kinds
        raise ValueError(f"its metadata describes no model ({error})") from error
    return model


def _fill(model: Any, file: "GgufFile") -> set[str]:
    """Returns the formats that had to be unpacked."""
    unpacked = set()
    for name, key in _keys(model, file).items():
        owner, _, attribute = key.rpartition(".")
        layers, format = [model.get_submodule(owner)], file.format(name)
        if name == _EMBEDDING and _HEAD not in file.shapes:
            layers.append(model.lm_head)
        is_matrix = len(file.shapes[name]) == 2
        if is_matrix and format in FORMATS:
            rows = torch.from_numpy(_in_stock_order(file.rows(name), name, model.config))
            try:
                to_blocks(layers, QuantizedWeight.from_gguf(rows, format), file.dtype)
            except ValueError as error:
                raise ValueError(f"it is damaged at {name}: {error}") from None
            continue
        values = _in_stock_order(file.floats(name).numpy(), name, model.config)
        parameter = Parameter(torch.from_numpy(values).to(file.dtype))
        for layer in layers:
            setattr(layer, attribute, parameter)
            if isinstance(layer, torch.nn.Linear) and is_matrix:
                vars(layer)[NOT_QUANTIZED] = f"the file has it in {format}"
        if is_matrix and format not in _FLOATS:
            unpacked.add(format)
    # Its frequencies are computed, not stored.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return unpacked


def _keys(model: Any, file: "GgufFile") -> dict[str, str]:
    """The state-dict key of each tensor. The file must have just those that the model needs."""
    keys = file.names_for(dict(model.named_parameters()), model.config.num_hidden_layers)
    if spare := file.shapes.keys() - keys.keys() - {_FREQUENCIES}:
        raise ValueError(f"it has a tensor {min(spare)}, for which the model has no place")
    for name, key in keys.items():
        if name not in file.shapes:
            raise ValueError(f"it has no tensor {name}")
        found, needed = file.shapes[name], tuple(model.get_parameter(key).shape)
        if found != needed:
            raise ValueError(f"{name} has shape {found}, but the metadata calls for {needed}")
    return keys


def _in_stock_order(rows: Any, name: str, config: Any) -> Any:
    """Llama's files interleave the rows of q and k. Blocks lie within rows, so bytes can move."""
    from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

    processor: Any = TENSOR_PROCESSORS.get(config.model_type, TensorProcessor)
    heads = {key: getattr(config, key) for key in ("num_attention_heads", "num_key_value_heads")}
    return processor(heads).process(weights=rows, name=name).weights
