"""Finding out which formula a layer class of transformers computes.

Names do not tell: many families have an RMSNorm, and they differ. So a class is recognised if its
code mentions nothing outside a formula's vocabulary, which rules out clamps, dropout and modes,
and if it then gives that formula's values on a sample.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from kernel_loader.extensions.core.autocast import without_autocast

_EPS_NAMES = frozenset({"variance_epsilon", "eps"})
_CAST_WORDS = {"torch", "to", "dtype", "float", "type_as", "float32", "float16", "bfloat16"}
_NORM_WORDS = {"weight", "_norm", "pow", "mean", "rsqrt", *_EPS_NAMES, *_CAST_WORDS}
_GATE_WORDS = {"ACT2FN", "activation", "nn", "functional", "silu", "shape", "group_size", "view"}
_ROTARY_WORDS = {"unsqueeze", "rotate_half"}
_TABLE_WORDS = {"inv_freq", "attention_scaling", "getattr", "device", "cat", "cos", "sin"}
# Some releases find the angles as a matrix product, outside autocast.
_PRODUCT_WORDS = {"expand", "shape", "transpose", "isinstance", "type", "str", "maybe_autocast"}
_DECODER_PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
_STEPS = (torch.sin, torch.exp, torch.atan, torch.cos, torch.sinh)  # no two of them commute
_EPS = 0.3
_KNOWN_WRAPPERS = ("forward_with_checkpointing", "new_forward")


class RmsFormula(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * (offset + weight)."""

    eps_name: str
    offset: int
    switch: str | None  # an attribute that may turn the weight off
    forward: Callable[..., Any]  # the code that was recognised


class GatedNormFormula(NamedTuple):
    gates_first: bool


class GatedFormula(NamedTuple):
    """activation(gate) * up, through the later layers."""

    inputs: tuple[str, ...]  # gate's and up's layers, or one whose halves they are
    activation_name: str
    later: tuple[str, ...]


_GATED_FORMULAS = (
    GatedFormula(("gate_proj", "up_proj"), "act_fn", ("down_proj",)),
    GatedFormula(("gate_proj", "up_proj"), "activation_fn", ("down_proj",)),
    GatedFormula(("gate_up_proj",), "activation_fn", ("down_proj",)),
    GatedFormula(("Wi",), "act", ("drop", "Wo")),
)


@functools.cache
def rms_formula(kind: type[Module]) -> RmsFormula | None:
    words, x = _words(kind), _sample()
    switch = "with_scale" if "with_scale" in words else None
    if not (eps_name := _eps_name(words - {"with_scale"})):
        return None
    weight, settings = x[0, 0].cos(), {eps_name: _EPS, "with_scale": True}
    if switch and not _gives(kind, {eps_name: _EPS, switch: False}, _normed(x)):
        return None
    for offset in (0, 1):
        if _gives(kind, {"weight": weight, **settings}, _normed(x) * (offset + weight)):
            return RmsFormula(eps_name, offset, switch, kind.forward)
    return None


def layer_norm_eps(kind: type[Module]) -> str | None:
    eps_name, x = _eps_name(_words(kind)), _sample()
    expected = _normed(x - x.mean(-1, keepdim=True)) * (weight := x[0, 0].cos())
    return (
        eps_name
        if eps_name and _gives(kind, {"weight": weight, eps_name: _EPS}, expected)
        else None
    )


def gated_norm_formula(kind: type[Module]) -> GatedNormFormula | None:
    if _eps_name(_words(kind, 2) - _GATE_WORDS) != "variance_epsilon":
        return None
    x = _sample()
    weight, gate = x[0, 0].cos(), x.flip(-1)
    settings = {"weight": weight, "variance_epsilon": _EPS, "activation": "silu", "group_size": 8}
    for first, normed in ((True, _normed(x * F.silu(gate))), (False, _normed(x) * F.silu(gate))):
        if _gives(kind, dict(settings), normed * weight, gate):
            return GatedNormFormula(first)
    return None


def gated_formula(kind: type[Module]) -> GatedFormula | None:
    words, x = _words(kind), _sample()
    for formula in _GATED_FORMULAS:
        inputs, activation, later = formula
        if words != {*inputs, activation, *later, *["chunk"] * (len(inputs) == 1)}:
            continue
        halves: list[Any] = [torch.sin, torch.cos]
        firsts = halves if len(inputs) == 2 else [lambda x: torch.cat((x.sin(), x.cos()), -1)]
        parts = {**dict(zip(inputs, firsts, strict=True)), activation: torch.exp}
        parts |= dict(zip(later, _STEPS[2:], strict=False))
        if _gives(kind, parts, _through(x.sin().exp() * x.cos(), _STEPS[2 : 2 + len(later)])):
            return formula
    return None


def chain_names(kind: type[Module]) -> tuple[str, ...] | None:
    """The parts of a layer that only applies them in turn, the second being an activation."""
    names = kind.forward.__code__.co_names if _words(kind) else ()
    if not 2 <= len(names) <= len(_STEPS) or "act" not in names[1]:
        return None
    parts = dict(zip(names, _STEPS, strict=False))
    return names if _gives(kind, parts, _through(_sample(), _STEPS[: len(names)])) else None


def is_linear(kind: type[Module]) -> bool:
    if _words(kind) != {"weight", "T", "bias"}:
        return False
    weight, x = _sample()[1], _sample()
    biases = (None, weight[:, 0])
    return all(_gives(kind, {"weight": weight, "bias": b}, F.linear(x, weight, b)) for b in biases)


def is_normed_sum(kind: type[Module]) -> bool:
    parts = dict(zip(("dense", "dropout", "LayerNorm"), _STEPS, strict=False))
    if _words(kind, 2) != parts.keys():
        return False
    x, residual = _sample(), _sample().flip(-1)
    return _gives(kind, parts, (x.sin().exp() + residual).atan(), residual)


def decoder_defaults(kind: type[Module]) -> dict[str, Any] | None:
    """Of a Llama-like layer, which hands every argument but the first on to its attention."""
    function = bare_forward(kind)[0]
    if function is None or {*function.__code__.co_names} != {*_DECODER_PARTS}:
        return None
    _, _, *named, rest = inspect.signature(function).parameters.values()
    if rest.kind is not rest.VAR_KEYWORD or any(p.default is p.empty for p in named):
        return None
    given, x = {name: object() for name in (*(p.name for p in named), "other")}, _sample()

    def attend(hidden_states: Tensor, **keywords: Any) -> tuple[Tensor, None]:
        return hidden_states.exp() * (keywords == given), None

    parts = dict(zip(_DECODER_PARTS, (torch.sin, attend, torch.atan, torch.cos), strict=True))
    middle = x + x.sin().exp()
    if not _agrees(lambda: function(_stub(kind, parts), x, **given), middle + middle.atan().cos()):
        return None
    return {p.name: p.default for p in named}


def turns_halves(rotary: Any) -> bool:
    """Whether it is the usual rotary embedding of q and k. `kernels` wraps that in a module."""
    function = _wrapped_function(rotary)
    if function is None or {*function.__code__.co_names} != _ROTARY_WORDS:
        return False
    q, cos, sin = _sample()[None], _sample()[:1].cos(), _sample()[1:].sin()
    turned = [x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin for x in (q, q.exp())]
    return _agrees(lambda: [*rotary(q, q.exp(), cos, sin)], turned)


def repeats_angles(kind: type[Module]) -> bool:
    """Whether it makes the rotary embedding's cos and sin, each as the same half twice."""
    function = inspect.unwrap(kind.forward)
    if not (kind.__module__.startswith("transformers.models.") and inspect.isfunction(function)):
        return False
    words = {*function.__code__.co_names}
    if "cos" not in words or not words <= _TABLE_WORDS | _PRODUCT_WORDS | _CAST_WORDS:
        return False
    x, positions = _sample(), torch.arange(6, device="cpu").view(2, 3)
    settings: dict[str, Any] = {"inv_freq": x[0, 0], "attention_scaling": 2.0}
    layer_type = ["some"] * ("layer_type" in inspect.signature(function).parameters)
    if layer_type:
        settings = {f"some_{name}": value for name, value in settings.items()}
    layer = _stub(kind, settings | {"rope_type": {"some": "default"} if layer_type else "default"})
    angles = (positions[..., None] * x[0, 0]).repeat(1, 1, 2)
    expected = [2 * angles.cos(), 2 * angles.sin()]
    return _agrees(lambda: [*kind.forward(layer, x, positions, *layer_type)], expected)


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


def _words(kind: type[Module], arguments: int = 1) -> set[str]:
    """Every attribute and global that a layer mentions, if it is transformers' own."""
    if not kind.__module__.startswith("transformers.models."):
        return set()
    methods = [kind.forward, getattr(kind, "_norm", kind.forward)]
    if not all(inspect.isfunction(m) and m.__code__.co_argcount == 1 + arguments for m in methods):
        return set()
    if len(inspect.signature(kind.forward).parameters) != 1 + arguments:
        return set()
    return {word for method in methods for word in method.__code__.co_names}


def _eps_name(words: set[str]) -> str | None:
    if "weight" not in words or len(words & _EPS_NAMES) != 1 or not words <= _NORM_WORDS:
        return None
    # Without a cast, the dtype of its result depends on autocast.
    return min(words & _EPS_NAMES) if words & {"float", "float32"} else None


def _sample() -> Tensor:
    return (torch.arange(48, dtype=torch.float32, device="cpu") * 1.7).sin().view(2, 3, 8) + 0.4


def _normed(x: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + _EPS).sqrt()


def _through(x: Tensor, steps: Any) -> Tensor:
    return functools.reduce(lambda value, step: step(value), steps, x)


def _stub(kind: type[Module], attributes: dict[str, Any]) -> Module:
    layer = kind.__new__(kind)
    vars(layer).update(attributes)
    return layer


def _gives(kind: type[Module], attributes: dict[str, Any], expected: Tensor, *more: Tensor) -> bool:
    return _agrees(lambda: kind.forward(_stub(kind, attributes), _sample(), *more), expected)


def _agrees(compute: Callable[[], Any], expected: Any) -> bool:
    try:
        with without_autocast("cpu"):
            torch.testing.assert_close(compute(), expected)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    return True
