"""What the code of transformers' attention and rotary layers does. No recording can run those."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from kernel_loader.extensions.core.autocast import without_autocast

_CAST_WORDS = {"torch", "to", "dtype", "float", "type_as", "float32", "float16", "bfloat16"}
_ROTARY_WORDS = {"unsqueeze", "rotate_half"}
_TABLE_WORDS = {"inv_freq", "attention_scaling", "getattr", "device", "cat", "cos", "sin"}
# Some releases find the angles as a matrix product, outside autocast.
_PRODUCT_WORDS = {"expand", "shape", "transpose", "isinstance", "type", "str", "maybe_autocast"}
_KNOWN_WRAPPERS = ("forward_with_checkpointing", "new_forward")


def turns_halves(rotary: Any) -> bool:
    """Whether it is the usual rotary embedding of q and k. `kernels` wraps that in a module."""
    function = _wrapped_function(rotary)
    if function is None or {*function.__code__.co_names} != _ROTARY_WORDS:
        return False
    q, cos, sin = sample()[None], sample()[:1].cos(), sample()[1:].sin()
    turned = [x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin for x in (q, q.exp())]
    return agrees(lambda: [*rotary(q, q.exp(), cos, sin)], turned)


def repeats_angles(kind: type[Module]) -> bool:
    """Whether it makes the rotary embedding's cos and sin, each as the same half twice."""
    function = inspect.unwrap(kind.forward)
    if not (kind.__module__.startswith("transformers.models.") and inspect.isfunction(function)):
        return False
    words = {*function.__code__.co_names}
    if "cos" not in words or not words <= _TABLE_WORDS | _PRODUCT_WORDS | _CAST_WORDS:
        return False
    x, positions = sample(), torch.arange(6, device="cpu").view(2, 3)
    settings: dict[str, Any] = {"inv_freq": x[0, 0], "attention_scaling": 2.0}
    layer_type = ["some"] * ("layer_type" in inspect.signature(function).parameters)
    if layer_type:
        settings = {f"some_{name}": value for name, value in settings.items()}
    layer = _stub(kind, settings | {"rope_type": {"some": "default"} if layer_type else "default"})
    angles = (positions[..., None] * x[0, 0]).repeat(1, 1, 2)
    expected = [2 * angles.cos(), 2 * angles.sin()]
    return agrees(lambda: [*kind.forward(layer, x, positions, *layer_type)], expected)


def bare_forward(kind: Any) -> tuple[Any, frozenset[str]]:
    """A transformers layer's own code, and the old keywords that wrappers round it would rename.

    None if it has any wrapper but those, and those of gradient checkpointing and of `kernels`.
    """
    function, renamed = kind.forward, set()
    if not kind.__module__.startswith("transformers.models."):
        return None, frozenset()
    while inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        if (
            function.__code__.co_name == "wrapped_func"
            and "old_name" in function.__code__.co_freevars
        ):
            renamed.add(inspect.getclosurevars(function).nonlocals["old_name"])
        elif function.__code__.co_name not in _KNOWN_WRAPPERS:
            return None, frozenset()
        function = function.__wrapped__
    is_own = inspect.isfunction(function) and function.__globals__["__name__"].startswith(
        "transformers."
    )
    return function if is_own else None, frozenset(renamed)


def _wrapped_function(rotary: Any) -> Any:
    if isinstance(rotary, Module):
        cells = inspect.getclosurevars(type(rotary).forward).nonlocals.values()
        rotary = next(filter(inspect.isfunction, cells), None)
    return rotary if inspect.isfunction(rotary) else None


def sample() -> Tensor:
    return (torch.arange(48, dtype=torch.float32, device="cpu") * 1.7).sin().view(2, 3, 8) + 0.4


def _stub(kind: type[Module], attributes: dict[str, Any]) -> Module:
    layer = kind.__new__(kind)
    vars(layer).update(attributes)
    return layer


def agrees(compute: Callable[[], Any], expected: Any) -> bool:
    try:
        with without_autocast("cpu"):
            torch.testing.assert_close(compute(), expected)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    return True
