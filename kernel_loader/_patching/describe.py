"""`describe`: each kind of layer in a model, and what runs it."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn import Module

from kernel_loader import nn
from kernel_loader._dispatch.text import columns
from kernel_loader._patching.classes import may_swap
from kernel_loader._patching.libraries import Rules, models_of, rules_of
from kernel_loader._patching.products import MARK
from kernel_loader._patching.quantizing.layers import NOT_QUANTIZED
from kernel_loader._patching.quantizing.rules import is_linear
from kernel_loader._patching.recording.programs import Program, activation_of, usual_program
from kernel_loader._patching.recording.record import code_class
from kernel_loader._patching.recording.steps import Kind
from kernel_loader._patching.replacements import replacement_for
from kernel_loader._patching.replaying import replay_rows
from kernel_loader._patching.routing import ATTENTION, BOUND_FORWARDS
from kernel_loader.nn._attention import ProjectedAttention
from kernel_loader.nn._blocks import BlockLayer
from kernel_loader.nn._fit import is_plain
from kernel_loader.nn._stacks import QuantizedStack
from kernel_loader.nn._torch_serves import torch_serves

_OURS = {nn.Linear.forward: "linear", nn.LayerNorm.forward: "layer_norm"}
_OURS[nn.RMSNorm.forward] = "rms_norm"
_TORCH_MAY_SERVE = {*_OURS.values(), "fused_linear", "add_rms_norm", "rotary_embedding"}
_TORCH_MAY_SERVE |= {"silu_and_mul", "gelu_and_mul"}
_WITH_REFERENCES = (torch.nn.Linear, torch.nn.LayerNorm, torch.nn.RMSNorm)
_BY_ITS_HOLDER = "the fused call of the layer that holds it"
_NO_KERNEL = "left alone: we have no kernel for what it computes"


class Description(str):
    """A table, which a notebook shows as one too."""

    def __repr__(self) -> str:
        return str(self)


def describe(model: Any) -> str:
    """A table of each kind of layer that computes: the ops that it runs on, or why it has none."""
    found: Counter[tuple[str, str]] = Counter()
    for root in models_of(model).values():
        libraries = rules_of(root)
        decided: dict[int, str] = {}  # by a layer's parents, which come first
        is_quantized = any(isinstance(layer, BlockLayer) for layer in root.modules())
        for layer in root.modules():
            if status := _status(layer, libraries, decided, is_quantized):
                found[type(layer).__name__, status] += 1
        found.update(row for rules in libraries for row in rules.other_rows(root))
        found.update(replay_rows(root))
    rows = [[name, str(count), status] for (name, status), count in found.items()]
    return Description("\n".join(columns([["layer", "count", "runs on"], *rows], left=3)))


def _status(
    layer: Module, libraries: Sequence[Rules], decided: dict[int, str], is_quantized: bool
) -> str | None:
    """None for one that does nothing, or only calls others."""
    if isinstance(layer, nn.QuantizedLinear):
        return f"quantized_linear, in {layer.format}"
    if isinstance(layer, QuantizedStack):  # its holder has the row
        return None
    if isinstance(layer, BlockLayer):
        return f"rows of blocks in {layer.format}"
    served = [status for rules in libraries if (status := rules.status(layer))]
    if any("_and_mul" in status for status in served):
        _note_activations(layer.children(), decided)
    own = _own_status(layer, decided)
    if own and not own.startswith("left alone"):
        served.insert(0, own)
    parts: list[str | None] = [*served] or [own]
    if reason := vars(layer).get(NOT_QUANTIZED):
        parts.append(f"not quantized: {reason}")
    elif is_quantized and not served and _has_matrices_of_another_kind(layer):
        parts.append("not quantized: we have no blocks for this kind of layer")
    return "; ".join(filter(None, parts)) or None


def _has_matrices_of_another_kind(layer: Module) -> bool:
    """As a convolution has, or experts outside transformers' interface."""
    stock = code_class(layer)
    if is_linear(stock) or issubclass(stock, torch.nn.Embedding) or replacement_for(stock):
        return False
    return any(weight is not None and weight.dim() > 1 for weight in layer._parameters.values())


def _own_status(layer: Module, decided: dict[int, str]) -> str | None:
    stock = code_class(layer)
    if stock.forward is Module.forward and "forward" not in vars(layer):
        return None
    if isinstance(layer, torch.jit.ScriptModule):
        return "left alone: it is TorchScript"
    if stock.forward in _OURS:
        return decided.get(id(layer)) or _by_weights(layer, _OURS[stock.forward])
    replacement = replacement_for(stock)
    program = None if replacement else usual_program(layer)
    if program and not (program.fusions or _computes(program) or ATTENTION in vars(layer)):
        return None
    if id(layer) in decided:
        return decided[id(layer)]
    ops = replacement.ops if replacement else _recorded_ops(layer, program)
    if isinstance(layer, ProjectedAttention) and isinstance(layer.out_proj, BlockLayer):
        ops = ops.replace("linear", "quantized_linear")
    if not ops:
        return _why_no_ops(layer, program)
    if reason := _why_stock(layer):
        return f"left alone: {reason}"
    if replacement and replacement.why_not and (reason := replacement.why_not(layer)):
        decided.update({id(part): f"left alone: {reason}" for part in layer.modules()})
        return decided[id(layer)]
    if "causal_conv1d" in ops:
        convolutions = (part for part in layer.children() if isinstance(part, torch.nn.Conv1d))
        decided.update(dict.fromkeys(map(id, convolutions), _BY_ITS_HOLDER))
    if "fused_linear" in ops or "_and_mul" in ops:
        _note_activations(_fused_parts(layer, program) if program else layer.children(), decided)
    return _by_weights(layer, ops)


def _computes(program: Program) -> bool:
    """In steps of its own."""
    steps = (step for step in program.tape.steps if not step.owner)
    return bool(program.tape.doubt) or any(
        step.kind in (Kind.RESULT, Kind.OWN) and step.name not in ("getitem", "unpacked")
        for step in steps
    )


def _recorded_ops(layer: Module, program: Program | None) -> str:
    fusions = program.fusions if program else []
    ops = [op for fusion in fusions for op in fusion.op.split(", ")]
    if program and program.norm_kind:
        ops = ops[:1]
    if ATTENTION in vars(layer) and "flash_attention" not in ops:
        ops.append("flash_attention, where it calls torch's SDPA")
    return ", ".join(dict.fromkeys(ops))


def _why_no_ops(layer: Module, program: Program | None) -> str:
    doubt = program and program.tape.doubt
    if doubt and not type(layer).__module__.startswith("torch.") and may_swap(layer):
        return f"left alone: its code {doubt}"
    return "left alone: its own code runs between its layers" if layer._modules else _NO_KERNEL


def _why_stock(layer: Module) -> str | None:
    state = vars(layer)
    if MARK not in state:
        if not hasattr(type(layer), "_patched_class") and not may_swap(layer):
            return "another tool goes by its class"
        return "the model is not patched, or this layer was added later"
    own = next((state[name] for name in BOUND_FORWARDS[::-1] if name in state), None)
    is_replaced = own is not None and getattr(own, "__func__", None) is not type(layer).forward
    return "its forward was replaced" if is_replaced and ATTENTION not in state else None


def _by_weights(layer: Module, ops: str) -> str:
    weights = [weight for weight in layer._parameters.values() if weight is not None]
    if not all(map(is_plain, weights)):
        return "left alone: its weights are not plain tensors"
    if any(weight.dtype is torch.float64 for weight in weights):
        is_leaf = not layer._modules and isinstance(layer, _WITH_REFERENCES)
        return f"{ops}, by the reference in float64" if is_leaf else "left alone: it is float64"
    sample = next((w.detach() for w in layer.parameters() if is_plain(w) and not w.is_meta), None)
    if sample is None or sample.is_cpu:
        return ops
    # On an accelerator, the loader may have nothing better than torch's function.
    known = {op: op in _TORCH_MAY_SERVE and torch_serves(op, sample) for op in ops.split(", ")}
    return ", ".join(
        f"torch's code for {op}" if is_torchs else op for op, is_torchs in known.items()
    )


def _note_activations(parts: Iterable[Module], decided: dict[int, str]) -> None:
    """One may have no op of its own, and yet be computed by one."""
    for part in parts:
        if activation_of(part) is not None:
            decided.setdefault(id(part), _BY_ITS_HOLDER)


def _fused_parts(layer: Module, program: Program) -> list[Module]:
    paths = {step.owner for fusion in program.fusions for step in fusion.covered}
    return [functools.reduce(getattr, path, layer) for path in paths if path]
