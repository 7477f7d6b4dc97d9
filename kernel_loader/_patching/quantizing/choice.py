"""Which layers `quantize` swaps, and why it leaves the others in floats."""

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from types import CodeType, MethodType
from typing import Any

import torch
from torch.nn import Embedding, Linear, Module, Parameter
from transformers.pytorch_utils import Conv1D

from kernel_loader._patching.quantizing.layers import layers_by_weight, matrix_of
from kernel_loader.extensions.shared.blocks.formats import FORMATS, PANEL_ROWS
from kernel_loader.nn import Linear as OurLinear
from kernel_loader.nn._blocks import BlockLayer

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"
_TASK_HEADS = {"classifier", "score", "qa_outputs"}  # which peft trains whole
_ADAPTER_PARTS = {"base_layer", "original_module"}  # where peft's wrappers keep what they wrap
_FACTS = {"dtype", "device", "shape"}  # of a weight, which cost nothing to read


def choose(
    model: Module, format: str, skip: str | Iterable[str]
) -> tuple[list[list[Module]], dict[Module, str]]:
    """The groups of layers that share a weight and can be swapped, and the reasons for the rest."""
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped(modules, skip)
    reasons: dict[Module, str] = {}
    for name, layer in modules.items():
        if isinstance(layer, Linear | Conv1D | Embedding) and not isinstance(layer, BlockLayer):
            reason = _by_place(name, modules, skipped) or _by_kind(layer, format)
            if reason:
                reasons.setdefault(layer, reason)
    chosen = []
    for group in layers_by_weight(model):
        linears = [layer for layer in group if isinstance(layer, Linear | Conv1D)]
        if linears and _can_share(group) and not any(layer in reasons for layer in group):
            chosen.append(group)
        else:
            for layer in linears:
                reasons.setdefault(layer, "it shares its weight with a layer that stays in floats")
    return chosen, {
        layer: why for layer, why in reasons.items() if not isinstance(layer, Embedding)
    }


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


def _by_place(name: str, modules: dict[str, Module], skipped: set[str]) -> str | None:
    parts = name.split(".")
    above = [".".join(parts[:depth]) for depth in range(len(parts))]
    if skipped.intersection([name, *above]):
        return "it is in skip"
    if "prompt_encoder" in parts or any(_ADAPTER_PARTS & modules[n]._modules.keys() for n in above):
        return "it is part of an adapter, or wrapped by one"
    if _TASK_HEADS.intersection(parts):
        return "it is a task's head"
    if any(parts[-1] in _weights_read(_stock_class(modules[n])) for n in above):
        return "the model's code reads its weight"
    return None


def _by_kind(layer: Any, format: str) -> str | None:
    kind = _stock_class(layer)
    own_forward = MethodType(type(layer).forward, layer)
    weight = layer._parameters.get("weight")
    if weight is None or vars(layer).get("forward", own_forward) != own_forward:
        return "another tool wraps it"
    if not _is_known(kind) or getattr(layer, "max_norm", None) is not None:
        return f"{kind.__name__} has code of its own"
    if type(weight) is not Parameter or weight.layout is not torch.strided or weight.is_meta:
        return "its weight is not a plain tensor with values"
    if weight.dtype not in _DTYPES or weight.dim() != 2:
        return "its weight is not a matrix of float32, bfloat16 or float16"
    (outputs, inputs), block = matrix_of(layer).shape, FORMATS[format].values
    if inputs % block or not inputs:
        return f"its {inputs} inputs do not fill blocks of {block}"
    if outputs < PANEL_ROWS:
        return f"it has fewer than {PANEL_ROWS} outputs"
    return None


def _stock_class(module: Module) -> Any:
    """As it was before `patch`."""
    return vars(type(module)).get("_stock_class", type(module))


def _is_known(kind: Any) -> bool:
    if kind in (Linear, OurLinear, Conv1D, Embedding):
        return True
    if Embedding in kind.__mro__:  # a family's own, such as a scaled one
        return kind.__module__.startswith("transformers.") and "self" not in _weights_read(kind)
    return f"{kind.__module__}.{kind.__name__}" == _FALCON_LINEAR


def _can_share(group: list[Module]) -> bool:
    weight = group[0]._parameters.get("weight")
    return all(
        isinstance(layer, Linear | Conv1D | Embedding)
        and layer._parameters.get("weight") is weight
        and isinstance(layer, Conv1D) == isinstance(group[0], Conv1D)
        for layer in group
    )


@functools.cache
def _weights_read(kind: type) -> frozenset[str]:
    """Each `name` for which `forward`, or a method that it reaches, uses `name.weight`'s values.

    Such code would run on a quantized layer too, but unpack the whole weight each time.
    """
    found, seen, pending = set(), {"forward"}, ["forward"]
    while pending:
        method = inspect.getattr_static(kind, pending.pop(), None)
        code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
        for words in _words(code) if code else ():
            pending += set(words) - seen
            seen.update(words)
            for owner, word, then in zip(words, words[1:], words[2:], strict=False):
                if word == "weight" and then not in _FACTS:
                    found.add(owner)
    return frozenset(found)


def _words(code: CodeType) -> Iterator[list[str]]:
    """For the code and each function in it, the name that each instruction loads, or ""."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # From Python 3.13, one instruction may load two variables.
    loaded = [s.argval[-1] if s.opname.count("FAST") == 2 else s.argval for s in steps]
    yield [name if isinstance(name, str) else "" for name in loaded]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
