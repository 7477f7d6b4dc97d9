"""Building a model from the tensors of a GGUF file."""

from typing import Any

import torch
from torch.nn import Parameter
from transformers import AutoModelForCausalLM

from kernel_loader._patching.quantizing.layers import NOT_QUANTIZED, to_blocks
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.integrations.transformers.gguf.config import check_supported, config_of
from kernel_loader.integrations.transformers.gguf.file import GgufFile
from kernel_loader.integrations.transformers.gguf.rotary import divide_frequencies

_FLOATS = ("f32", "f16", "bf16")
_EMBEDDING, _HEAD, _FREQUENCIES = "token_embd.weight", "output.weight", "rope_freqs.weight"


def read_model(path: str) -> tuple[Any, set[str]]:
    """The model, and the formats that had to be unpacked."""
    file = GgufFile(path)
    model = _empty_model(file)
    return model, _fill(model, file)


def _empty_model(file: GgufFile) -> Any:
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


def _fill(model: Any, file: GgufFile) -> set[str]:
    unpacked = set()
    for name, key in _keys(model, file).items():
        owner, _, attribute = key.rpartition(".")
        layers, format = [model.get_submodule(owner)], file.format(name)
        if name == _EMBEDDING and _HEAD not in file.shapes:
            layers.append(model.lm_head)
        is_matrix = len(file.shapes[name]) == 2
        if is_matrix and format in FORMATS:
            rows = torch.from_numpy(_in_stock_order(file.rows(name), name, file, model.config))
            try:
                to_blocks(layers, QuantizedWeight.from_gguf(rows, format), file.dtype)
            except ValueError as error:
                raise ValueError(f"it is damaged at {name}: {error}") from None
            continue
        values = _in_stock_order(file.floats(name).numpy(), name, file, model.config)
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


def _keys(model: Any, file: GgufFile) -> dict[str, str]:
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


def _in_stock_order(rows: Any, name: str, file: GgufFile, config: Any) -> Any:
    """Llama's files interleave the halves of each head of q and k. Blocks lie within rows."""
    is_rotated = ".attn_q." in name or ".attn_k." in name
    if not is_rotated or file.metadata["general.architecture"] != "llama":
        return rows
    pairs = rows.reshape(-1, config.head_dim // 2, 2, *rows.shape[1:])
    return pairs.swapaxes(1, 2).reshape(rows.shape)
