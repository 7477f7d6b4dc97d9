"""Building a model from the tensors of a GGUF file, one at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Parameter
from transformers import AutoModelForCausalLM

from kernel_loader._patching.quantizing.layers import NOT_QUANTIZED, to_blocks
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.integrations.transformers.experts.quantized import hold_blocks, why_not_stacked
from kernel_loader.integrations.transformers.gguf.config import config_of, family_of
from kernel_loader.integrations.transformers.gguf.families import Family
from kernel_loader.integrations.transformers.gguf.file import EMBEDDING, FLOATS, HEAD, GgufFile
from kernel_loader.integrations.transformers.gguf.names import is_transposed, sources_of
from kernel_loader.integrations.transformers.gguf.source import Source, row_axis

# For blocks that cannot be rearranged as they are. Products round their inputs as finely.
_FINEST = "q8_0"


def read_model(path: str, device: torch.device, dtype: torch.dtype | None) -> tuple[Any, set[str]]:
    """The model, and the formats that had to be unpacked."""
    file = GgufFile(path)
    family = family_of(file)
    model = _empty_model(file, family, dtype or _usual_dtype(file, family, device))
    sources, dtype = sources_of(model, file, family.undo), model.config.dtype
    _compute_buffers(model, device)
    for key, source in sources.items():
        _fill(model, key, source, file, device, dtype)
    return model, {file.format(name) for name in file.shapes} - FORMATS.keys() - FLOATS.keys()


def _usual_dtype(file: GgufFile, family: Family, device: torch.device) -> torch.dtype:
    """That of its matrices, if they have one. A file in half precision has float32 norms."""
    format, *others = {file.format(name) for name in file.shapes} - {"f32"} or {"f32"}
    if others or format not in FLOATS or (format == "f16" and family.overflows_float16):
        return torch.float32 if device.type == "cpu" else torch.bfloat16
    return FLOATS[format]


def _empty_model(file: GgufFile, family: Family, dtype: torch.dtype) -> Any:
    try:
        config = config_of(file, family)
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, dtype=dtype)
    except ValueError:
        raise
    except Exception as error:  # configs and layers refuse bad sizes with errors of many kinds
        raise ValueError(f"its metadata describes no model ({error})") from error


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Those that are not stored, such as rotary frequencies, as `from_pretrained` computes them."""
    keys = [key for key, _ in model.named_non_persistent_buffers(remove_duplicate=False)]
    for key in keys:
        _put(model, key, torch.full_like(model.get_buffer(key), torch.nan, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()  # the others have no data yet
    for key in keys:
        if model.get_buffer(key).isnan().any():
            raise ValueError(f"its metadata gives no values for {key}")
        _put(model, key, model.get_buffer(key).to(device))


def _put(model: Any, key: str, tensor: Tensor) -> None:
    owner, _, attribute = key.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _fill(
    model: Any, key: str, source: Source, file: GgufFile, device: torch.device, dtype: torch.dtype
) -> None:
    owner, _, attribute = key.rpartition(".")
    layers = [model.get_submodule(owner)]
    if source.name == EMBEDDING and HEAD not in file.shapes:
        layers.append(model.lm_head)
    is_matrix = attribute == "weight" and isinstance(layers[0], Linear | Embedding)
    if is_matrix and (blocks := _blocks(source, file, device)) is not None:
        to_blocks(layers, blocks, dtype)
        return
    is_stack = row_axis(source.name) == 1 and source.name.endswith(".weight")
    can_stack = is_stack and why_not_stacked(layers[0]) is None
    if can_stack and (blocks := _blocks(source, file, device)) is not None:
        hold_blocks(layers[0], {attribute: blocks}, dtype)
        return
    empty, values = getattr(layers[0], attribute), source.floats(file)
    values = _as(values.mT if is_transposed(model, key) else values, empty.dtype, source).to(device)
    tensor = Parameter(values) if isinstance(empty, Parameter) else values
    for layer in layers:
        setattr(layer, attribute, tensor)
        if is_matrix and isinstance(layer, Linear):
            formats = " and ".join(dict.fromkeys(map(file.format, source.parts)))
            how = ", and partly transposed" if source.convert else ""
            vars(layer)[NOT_QUANTIZED] = f"the file has it in {formats}{how}"


def _blocks(source: Source, file: GgufFile, device: torch.device) -> QuantizedWeight | None:
    if source.convert or any(file.format(name) not in FORMATS for name in source.parts):
        return None
    format = source.block_format(file)
    rows = (source.blocks(file, format) if format else source.floats(file)).flatten(0, -2)
    try:
        if format:
            return QuantizedWeight.from_gguf(rows.to(device), format)
        return QuantizedWeight.quantize(rows, _FINEST).to(device)
    except ValueError as error:
        raise ValueError(f"it is damaged at {' or '.join(source.parts)}: {error}") from None


def _as(values: Tensor, dtype: torch.dtype, source: Source) -> Tensor:
    """A copy, if `values` is only part of its memory."""
    is_part = values.untyped_storage().nbytes() > values.nbytes
    converted = values.to(dtype, copy=is_part).contiguous()
    if dtype == torch.float16 != values.dtype and converted.isinf().any():
        raise ValueError(f"{source.name} has a value that is too large for float16")
    return converted
