"""What the `save_pretrained` and `from_pretrained` of transformers and diffusers have in common.

A checkpoint holds each weight as GGUF's bytes under its usual key, and its config names each
layer's format. Those bytes never have the float weight's shape, so a library alone refuses them.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Module, MultiheadAttention, Parameter

from kernel_loader._patching.quantizing.layers import (
    formats_of,
    layers_by_weight,
    sizes_of,
    to_blocks,
)
from kernel_loader._patching.quantizing.recipes import checked_recipe
from kernel_loader._patching.quantizing.rules import is_linear, rules_of
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight, check_width, format_named
from kernel_loader.nn._attention import (
    PROJECTIONS,
    ProjectedAttention,
    hold_projections,
    projections_of,
)
from kernel_loader.nn._blocks import BlockLayer, format_in
from kernel_loader.nn._stacks import Stack

METHOD: Any = "kernel_loader"  # the name that checkpoints hold
_TRIM_VALUES = 4 << 20


def config_fields(
    formats: Mapping[str, str] | None = None, format: str = "q8_0", skip: Any = (), **others: Any
) -> dict[str, Any]:
    """A checkpoint's `formats` map the name of each quantized layer to its format.

    A user gives the arguments of `quantize` instead, for a checkpoint in floats.
    """
    if formats is not None:
        return {"formats": {name: format_named(each, FORMATS) for name, each in formats.items()}}
    if unknown := others.keys() - {"quant_method"}:
        raise TypeError(f"quantization_config has {min(unknown)!r}; it takes format and skip")
    is_many = isinstance(skip, Iterable) and not isinstance(skip, str)
    return {"format": checked_recipe(format), "skip": [*skip] if is_many else skip}


def check_config(config: Any, is_in_blocks: bool) -> None:
    if is_in_blocks and not hasattr(config, "formats"):
        raise ValueError("the checkpoint's quantization_config does not name its formats")
    if not is_in_blocks and hasattr(config, "formats"):
        raise ValueError("this checkpoint is in floats; give quantization_config one format")


def is_ours(config: Any) -> bool:
    """Of a `quantization_config`, which may be a dictionary or None."""
    if isinstance(config, Mapping):
        return bool(config.get("quant_method") == METHOD)
    return bool(getattr(config, "quant_method", None) == METHOD)


def has_other_quantizer(model: Module) -> bool:
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer is not None and not is_ours(quantizer.quantization_config)


def check_no_other_quantizer(models: Iterable[Any]) -> None:
    for model in filter(has_other_quantizer, models):
        other = type(model.hf_quantizer).__name__
        raise ValueError(f"model is already quantized by {other}; load it in floats first")


def needs_our_save(model: Module, config: Any, state: Mapping[str, Any] | None = None) -> bool:
    """Whether the library's own save would write something that does not load."""
    if has_other_quantizer(model):
        return False
    if is_ours(config) or any(_names_format(*item) for item in (state or {}).items()):
        return True
    return any(isinstance(layer, BlockLayer | ProjectedAttention) for layer in model.modules())


def checkpoint_of(model: Module, state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors to store, and the formats. `state` may be of an earlier time, or in floats."""
    formats = {n: f for n, f in formats_of(model).items() if _are_bytes(state.get(f"{n}.weight"))}
    tensors = dict(state)
    for key, value in state.items():
        if _names_format(key, value):
            formats[key.removesuffix(".weight_format")] = format_in(tensors.pop(key))
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, MultiheadAttention):
            parts = [f"{name}.{part}" for part in PROJECTIONS]
            for part in parts if formats.keys().isdisjoint(parts) else ():  # it loads as torch's
                if f"{part}.weight" in tensors:
                    tensors[f"{part}_weight"] = tensors.pop(f"{part}.weight")
    return tensors, formats


@contextlib.contextmanager
def replaced(holder: Any, **values: Any) -> Iterator[None]:
    """Sets attributes of an instance for the time of a save. None removes one."""
    state = vars(holder)
    before = {name: state.pop(name) for name in values if name in state}
    state.update({name: value for name, value in values.items() if value is not None})
    try:
        yield
    finally:
        for name in values:
            state.pop(name, None)
        state.update(before)


class Loading:
    """Each float weight gives way to one of bytes, which the library then loads and ties."""

    def __init__(self, model: Module, formats: Mapping[str, str], prefix: str = "") -> None:
        """`prefix` names the base model. The checkpoint may have had another head, or none."""
        self._model, self._untrimmed = model, 0
        self.expected: dict[Any, tuple[str, str, torch.dtype]] = {}
        modules = dict(model.named_modules(remove_duplicate=False))
        for name, format in formats.items():
            places = (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}")
            found = (_layer_at(modules, place) for place in places)
            layer = next((layer for layer in found if layer is not None), None)
            if layer is not None and layer not in self.expected:
                self._expect(layer, name, format)

    def _expect(self, layer: Any, name: str, format: str) -> None:
        if not (is_linear(type(layer)) or isinstance(layer, Embedding | Stack)):
            raise ValueError(f"the checkpoint has {name} in blocks, but it is no linear layer")
        (outputs, inputs), (values, size, *_) = sizes_of(layer), FORMATS[format]
        check_width(name, inputs, format)
        self.expected[layer] = name, format, layer.weight.dtype
        blocks = torch.empty(outputs, inputs // values * size, dtype=torch.uint8, device="meta")
        layer.weight = Parameter(blocks, requires_grad=False)

    def finish(self, was_loaded: Callable[[Tensor], bool]) -> None:
        groups: list[list[Any]] = layers_by_weight(self._model.modules())
        for group in groups:
            if found := [self.expected[layer] for layer in group if layer in self.expected]:
                self._trim_now_and_then(group[0].weight)
                _swap_loaded(group, was_loaded, *found[0])

    def _trim_now_and_then(self, weight: Tensor) -> None:
        """glibc would keep most of what each weight frees, in holes that the next does not fit."""
        self._untrimmed += weight.numel()
        if self._untrimmed > _TRIM_VALUES and sys.platform == "linux":
            self._untrimmed = 0
            with contextlib.suppress(AttributeError):  # another C library
                ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _layer_at(modules: dict[str, Module], place: str) -> Module | None:
    above, _, name = place.rpartition(".")
    parent = modules.get(above)
    if isinstance(parent, MultiheadAttention) and name in PROJECTIONS:
        if not isinstance(parent, ProjectedAttention):
            hold_projections(parent, projections_of(parent))
        return parent._modules.get(name)
    if parent is not None and place not in modules:
        for stack in filter(None, (each.stacks_of(parent).get(name) for each in rules_of(parent))):
            stack.take_place()
            modules[place] = stack
    return modules.get(place)


def _swap_loaded(
    group: list[Any],
    was_loaded: Callable[[Tensor], bool],
    name: str,
    format: str,
    dtype: torch.dtype,
) -> None:
    blocks, is_hooked = group[0].weight, any("_hf_hook" in vars(layer) for layer in group)
    if not is_hooked and not was_loaded(blocks):
        raise ValueError(f"the checkpoint has no {format} blocks that fit {name}.weight")
    if is_hooked or blocks.is_meta:
        raise ValueError("device_map must put the whole of a quantized model on one device")
    try:
        with torch.inference_mode(False):
            weight = QuantizedWeight.from_gguf(blocks.detach(), format)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the checkpoint's {name}.weight is damaged: {error}") from None
    to_blocks(group, weight, dtype)


def _are_bytes(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.uint8


def _names_format(key: str, value: Any) -> bool:
    """bitsandbytes has a key of that name too, for a scalar."""
    return key.endswith(".weight_format") and _are_bytes(value) and value.dim() == 1
