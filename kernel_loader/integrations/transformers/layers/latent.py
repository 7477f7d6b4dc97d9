"""Attention layers that cache latents, as DeepSeek's do, and expand all of them at each step."""

import ast
import functools
import inspect
import textwrap
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernel_loader._patching.products import is_plain_inference, weight_of
from kernel_loader.integrations.transformers.attention.latent import Latent
from kernel_loader.integrations.transformers.attention.stepping import MEANING
from kernel_loader.integrations.transformers.layers.code import agrees, sample

EXPAND = "expand_kv"
_MOST_QUERIES = 32  # for many more, expanding is the cheaper
_EXPANDING_WORDS = {
    *("kv_b_proj", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("torch", "shape", "view", "transpose", "split", "expand", "new_empty", "copy_"),
}


def expands_latents(stock: Any, forward: Any) -> bool:
    """Whether it does so in the usual way, and only to hand them to the attention function."""
    expand = getattr(stock, EXPAND, None)
    if not inspect.isfunction(expand) or {*expand.__code__.co_names} != _EXPANDING_WORDS:
        return False
    latent, rope, weight = sample()[:, None], sample()[:, None, :, :2].exp(), sample().view(6, 8)
    sizes = {"qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 1}
    layer = SimpleNamespace(kv_b_proj=lambda x: x @ weight.T, **sizes)
    both = latent @ weight.view(2, 3, 8).mT
    expected = [torch.cat([both[..., :2], rope.expand(2, 2, 3, 2)], 3), both[..., 2:]]
    return agrees(lambda: [*expand(layer, latent, rope)], expected) and _hands_on(forward)


def is_a_step(x: Any) -> bool:
    """On a GPU, no kernel of ours is known to beat the expansion."""
    is_short = type(x) is Tensor and x.is_cpu and x.dim() == 3 and not x.is_nested
    return is_short and is_plain_inference(x) and x.shape[1] <= _MOST_QUERIES


def unexpanded(layer: Any, queries: int, latent: Any, rope: Any) -> tuple[Any, Any]:
    """In place of `expand_kv`."""
    expand, projection = getattr(layer, EXPAND), layer._modules.get("kv_b_proj")
    is_plain = type(latent) is type(rope) is Tensor and latent.dim() == rope.dim() == 4
    if is_plain and (latent.shape[2] > queries or hasattr(latent, MEANING)):
        weight = weight_of(projection)
        is_shared = latent.shape[1] == rope.shape[1] == 1
        if is_shared and weight is not None and projection._parameters.get("bias", False) is None:
            return (Latent((latent, rope), weight, expand),) * 2
    return expand(latent, rope)  # type: ignore[no-any-return]


@functools.cache
def _hands_on(forward: Any) -> bool:
    try:
        nodes = [*ast.walk(ast.parse(textwrap.dedent(inspect.getsource(forward))))]
    except (OSError, SyntaxError):
        return False
    results, allowed = [], []
    for node in nodes:
        match node:
            case ast.Assign(
                [ast.Tuple([ast.Name() as key, ast.Name() as value])],
                ast.Call(ast.Attribute(ast.Name("self"), "expand_kv"), [_, _], []),
            ):
                results.append((key.id, value.id))
                allowed += [key, value]
            case ast.Subscript(ast.Attribute(ast.Name() as name, "shape"), ast.Constant(2)):
                allowed.append(name)
    expansions = [n for n in nodes if isinstance(n, ast.Attribute) and n.attr == EXPAND]
    if len(results) != 1 or len(expansions) != 1:
        return False
    for node in nodes:
        match node:
            case ast.Call(
                ast.Name("attention_interface"), [_, _, ast.Name() as key, ast.Name() as value, *_]
            ) if [(key.id, value.id)] == results:
                allowed += [key, value]
    return all(n in allowed for n in nodes if isinstance(n, ast.Name) and n.id in results[0])
