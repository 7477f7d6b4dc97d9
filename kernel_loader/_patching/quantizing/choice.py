"""Which layers `quantize` swaps, and why it leaves the others in floats."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch.nn import Embedding, Linear, Module, MultiheadAttention, Parameter

from kernel_loader._patching.products import stock_class
from kernel_loader._patching.quantizing.heads import Norm, is_named_as_head, last_norm
from kernel_loader._patching.quantizing.layers import layers_by_weight, linear_class, sizes_of
from kernel_loader._patching.quantizing.recipes import LEAST_BLOCK, format_for
from kernel_loader._patching.quantizing.rules import QuantizingRules, is_linear
from kernel_loader._patching.quantizing.trial import multiplies_on_blocks
from kernel_loader._patching.quantizing.weight_reads import weights_read
from kernel_loader.extensions.shared.blocks.formats import PANEL_ROWS
from kernel_loader.nn._attention import ProjectedAttention, projections_of
from kernel_loader.nn._blocks import BlockLayer, is_transposed
from kernel_loader.nn._stacks import Stack

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TASK_HEADS = {"classifier", "score", "qa_outputs"}  # which peft trains whole
_ADAPTER_PARTS = {"base_layer", "original_module"}  # where peft's wrappers keep what they wrap
# Embeddings of anything but tokens are small, and their errors reach every token alike.
_OTHER_TABLES = re.compile(r"(^|_)(pos|wpe|type|rel|bias|dist|time)", re.IGNORECASE)
_IS_READ = "the model's code reads its weight"


class Choice(NamedTuple):
    groups: dict[str, list[Module]]  # of layers that share a weight, by that weight's name
    formats: dict[str, str]  # by the same names
    norms: dict[str, Norm]  # for the heads among them
    projections: dict[Module, dict[str, Linear]]  # new layers that each attention must take
    reasons: dict[Module, str]  # for the layers that stay in floats


def choose(
    model: Module,
    recipe: str,
    skip: str | Iterable[str],
    rules: list[QuantizingRules],
    before_loading: bool = False,
) -> Choice:
    """The model does not change."""
    modules = dict(model.named_modules(remove_duplicate=False))
    projections = {layer: found for layer in model.modules() if (found := _projections(layer))}
    stacks = {m: own for m in model.modules() for r in rules if (own := r.stacks_of(m))}
    added: dict[Module, Any] = {**projections, **stacks}
    for name, layer in [*modules.items()]:
        modules |= {f"{name}.{n}".lstrip("."): new for n, new in added.get(layer, {}).items()}
    skipped = _skipped(modules, skip)
    linears = {layer for layer in modules.values() if _multiplies(layer)}
    known = linears | {layer for layer in modules.values() if isinstance(layer, Embedding)}
    reasons: dict[Module, str] = {}
    for name, layer in modules.items():
        if layer in known and not isinstance(layer, BlockLayer):
            reason = _by_place(name, modules, skipped, rules) or _by_kind(layer, before_loading)
            if reason:
                reasons.setdefault(layer, reason)

    names = {layer: name for name, layer in reversed(modules.items())}
    groups, formats, norms = {}, {}, {}
    for group in layers_by_weight(m for m in dict.fromkeys(modules.values()) if m not in added):
        name, multiplies = names[group[0]], not linears.isdisjoint(group)
        if group[0] in known and not multiplies and _OTHER_TABLES.search(name.rpartition(".")[2]):
            reasons.setdefault(group[0], "it is no table of tokens")
        if _can_share(group) and not reasons.keys() & group:
            key, inputs = f"{name}.weight".lstrip("."), sizes_of(group[0])[1]
            is_head = is_named_as_head(name) or (multiplies and not linears.issuperset(group))
            groups[key], formats[key] = group, format_for(recipe, name, inputs, modules, is_head)
            if is_head and (norm := last_norm(modules, inputs)):
                norms[key] = norm
        else:
            for layer in known.intersection(group):
                reasons.setdefault(layer, "it shares its weight with a layer that stays in floats")
    for attention, layers in [*projections.items()]:
        if all(layer in reasons for layer in layers.values()):
            reasons[attention] = reasons[projections.pop(attention).popitem()[1]]
    for holder, parts in stacks.items():
        for part in filter(reasons.__contains__, parts.values()):
            reasons[holder] = reasons.pop(part)
    return Choice(groups, formats, norms, projections, reasons)


def _multiplies(layer: Module) -> bool:
    return isinstance(layer, Stack) or is_linear(_stock_class(layer))


def _projections(layer: Any) -> dict[str, Linear]:
    if not _is_torchs_attention(layer) or isinstance(layer, ProjectedAttention):
        return {}
    layers = projections_of(layer)
    return layers if len(layers) == (1 if layer._qkv_same_embed_dim else 3) else {}


def _is_torchs_attention(layer: Module) -> bool:
    return _stock_class(layer).forward is MultiheadAttention.forward and not _is_wrapped(layer)


def _skipped(modules: dict[str, Module], skip: str | Iterable[str]) -> set[str]:
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip must hold names of modules, but it is a {type(skip).__name__}")
    names: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold names of modules, not a {type(pattern).__name__}")
        found = {n for n in modules if fnmatchcase(n, pattern) or fnmatchcase(n, f"*.{pattern}")}
        if not found:
            raise ValueError(f"skip has {pattern!r}, which matches no module of the model")
        names |= found
    return names


def _by_place(
    name: str, modules: dict[str, Module], skipped: set[str], rules: list[QuantizingRules]
) -> str | None:
    parts = name.split(".")
    above = [".".join(parts[:depth]) for depth in range(len(parts))]
    if skipped.intersection([name, *above]):
        return "it is in skip"
    if "prompt_encoder" in parts or any(_ADAPTER_PARTS & modules[n]._modules.keys() for n in above):
        return "it is part of an adapter, or wrapped by one"
    if _TASK_HEADS.intersection(parts):
        return "it is a task's head"
    parent, own_names = modules[above[-1]], parts[-1:]
    if isinstance(parent, MultiheadAttention):
        if not _is_torchs_attention(parent):
            return _IS_READ
        own_names = parts[-2:]
    if any(weights_read(_stock_class(modules[n])).intersection(own_names) for n in above):
        return _IS_READ
    return next(filter(None, (each.keeps_floats_in(parent) for each in rules)), None)


def _by_kind(layer: Any, before_loading: bool) -> str | None:
    kind, weight = _stock_class(layer), layer._parameters.get("weight")
    if weight is None or _is_wrapped(layer):
        return "another tool wraps it"
    has_values = before_loading or not weight.is_meta
    if type(weight) is not Parameter or weight.layout is not torch.strided or not has_values:
        return "its weight is not a plain tensor with values"
    if weight.dtype not in _DTYPES or weight.dim() != 2 + (kind is Stack):
        return "its weight is not a matrix of float32, bfloat16 or float16"
    outputs, inputs = sizes_of(layer)
    across, down = ("columns", "rows") if isinstance(layer, Embedding) else ("inputs", "outputs")
    if inputs % LEAST_BLOCK or not inputs:
        return f"its {inputs} {across} do not fill blocks of {LEAST_BLOCK}"
    if kind is Stack:  # each expert, and each half of a gate, starts a panel
        unit, each = PANEL_ROWS * (1 + ("gate" in layer.parameter)), outputs // (layer.experts or 1)
        return f"its {each} outputs are no multiple of {unit}" if each % unit or not each else None
    if outputs < PANEL_ROWS:
        return f"it has fewer than {PANEL_ROWS} {down}"
    return None if _computes_as_torchs(layer, kind) else f"{kind.__name__} has code of its own"


def _computes_as_torchs(layer: Any, kind: Any) -> bool:
    if hasattr(kind, "weight"):
        return False
    if isinstance(layer, Embedding):
        reads = kind.forward is not Embedding.forward and "self" in weights_read(kind)
        return layer.max_norm is None and not reads
    made = linear_class(kind)
    return not made._multiplies or multiplies_on_blocks(layer, made)


def _is_wrapped(layer: Module) -> bool:
    own = MethodType(type(layer).forward, layer)
    return vars(layer).get("forward", own) != own or "parametrizations" in layer._modules


def _stock_class(module: Module) -> Any:
    """As it was before `patch`."""
    return stock_class(type(module))


def _can_share(group: list[Module]) -> bool:
    if any(isinstance(layer, Stack) for layer in group):
        return len(group) == 1
    weight = group[0]._parameters.get("weight")
    return all(
        (is_linear(kind) or issubclass(kind, Embedding))
        and layer._parameters.get("weight") is weight
        and is_transposed(kind) == is_transposed(type(group[0]))
        for layer in group
        for kind in [_stock_class(layer)]
    )
