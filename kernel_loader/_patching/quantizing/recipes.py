"""The format of each weight, given the format or the recipe that the user names."""

import re
from collections.abc import Mapping

from torch.nn import Module

from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.weight import format_named

LEAST_BLOCK = min(format.values for format in FORMATS.values())

_RECIPES = {"q4_k_m": ("q4_k", "q6_k")}  # for most weights, and for those that matter most
_IN_SMALL_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}  # none is less exact

# Attention's values, alone or with its queries and keys; and an MLP's last product.
_SENSITIVE = re.compile(
    r"\.(v|v_proj|value|to_v|wv|kv_b_proj|W?qkv|qkv_proj|c_attn|query_key_value|attn\.in_proj"
    r"|down_(proj|blocks)|fc2|w2|linear2|dense_4h_to_h|output_linear|mlp\.c_proj"
    r"|(mlp|DenseReluDense)\.wo|\d+\.output\.dense)$"
)


def checked_recipe(format: object) -> str:
    """A format's name is the recipe that puts every weight in it."""
    return format_named(format, [*FORMATS, *_RECIPES])


def usual_formats(recipe: str) -> set[str]:
    usual = _RECIPES.get(recipe, [recipe])[0]
    return {usual, _IN_SMALL_BLOCKS.get(usual, usual)}


def format_for(
    recipe: str, name: str, inputs: int, modules: Mapping[str, Module], is_head: bool
) -> str:
    usual, better = _RECIPES.get(recipe, (recipe, recipe))
    is_sensitive = _SENSITIVE.search(f".{name}") and _is_in_favoured_layer(name, modules)
    format = better if is_head or is_sensitive else usual
    return _IN_SMALL_BLOCKS.get(format, format) if inputs % FORMATS[format].values else format


def _is_in_favoured_layer(name: str, modules: Mapping[str, Module]) -> bool:
    """As in GGUF files: the first and last eighth of a stack, and every third layer between."""
    parts = name.split(".")
    depth = next((depth for depth, part in enumerate(parts) if part.isdecimal()), None)
    if depth is None:
        return True
    place, count = int(parts[depth]), len(modules[".".join(parts[:depth])]._modules)
    between = range(count // 8, count * 7 // 8)
    return place not in between or place in between[2::3]
