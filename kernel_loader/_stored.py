"""Every name that a pickle may hold, and where its object lives today.

A new pickle names a public module or this one, so any other file is free to move.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

_Named = TypeVar("_Named")
_TRANSFORMERS = "integrations.transformers"
_COLOSSALAI = "compat.colossalai"

# The name in a pickle: the module that defines it, and after a colon its name there, if another.
_HOMES = {
    "_restore": "_dispatch.loader",
    "NoKernelError": "extensions.core.refusal",
    "Refusal": "extensions.core.refusal",
    "Replay": "_replay.replay",
    "SeqLenInfo": "extensions.ops.attention.seq_len_info",
    "new_patched_layer": "_patching.classes",
    "_new_layer": "_patching.classes:new_patched_layer",
    "causal_lm_loss": f"{_TRANSFORMERS}.layers.loss",
    "_Forward": "integrations.diffusers.former",
    "new_embedding": "_patching.quantizing.embedding",
    "QuantizedEmbedding": "_patching.quantizing.embedding",
    "ProjectedAttention": "nn._attention",
    "Stack": "nn._stacks",
    "QuantizedStack": "nn._stacks",
    "new_stack_holder": "nn._stacks",
    "QuantizedExperts": f"{_TRANSFORMERS}.experts.quantized",
    "QuantizedLlama4Experts": f"{_TRANSFORMERS}.experts.llama4",
    "subclass_on": "nn._subclasses",
    "DiffusersBlockConfig": "integrations.diffusers.quantized",
    "DiffusersBlockQuantizer": "integrations.diffusers.quantized",
    "_tell_at_call": f"{_TRANSFORMERS}.attention.coverage",
    "config_view": f"{_TRANSFORMERS}.configs",
    "new_wrapped_model": f"{_TRANSFORMERS}.model_class",
    "new_fused_model": f"{_TRANSFORMERS}.model_class:new_wrapped_model",
    "BlockConfig": f"{_TRANSFORMERS}.quantized.quantizer",
    "BlockQuantizer": f"{_TRANSFORMERS}.quantized.quantizer",
    "cast_input": f"{_TRANSFORMERS}.quantized.wide_layers",
    "CPUAdamOptimizer": f"{_COLOSSALAI}._cpu_adam",
    "forward_affine": f"{_COLOSSALAI}._layer_norm:LayerNorm().forward_affine",
    "backward_affine": f"{_COLOSSALAI}._layer_norm:LayerNorm().backward_affine",
}
# Modules that are gone, under which released pickles hold those names.
_FORMER_MODULES = {
    "_loader",
    "extensions.refusal",
    "extensions.flash_attention.seq_len_info",
    f"{_COLOSSALAI}._other_loaders",
    f"{_TRANSFORMERS}._coverage",
    f"{_TRANSFORMERS}._fused_loss",
    f"{_TRANSFORMERS}._patch",
    f"{_TRANSFORMERS}._patch_classes",
    f"{_TRANSFORMERS}._patch_layers",
    f"{_TRANSFORMERS}._quantized_embedding",
    f"{_TRANSFORMERS}._quantizer",
}


def stored(value: _Named) -> _Named:
    """Marks a private function or class that pickles hold. It needs a row in the table."""
    value.__module__ = __name__
    return value


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"kernel-loader stores nothing named {name!r}")
    module, _, path = _HOMES[name].partition(":")
    found: Any = importlib.import_module(f"{__package__}.{module}")
    for step in (path or name).split("."):
        found = getattr(found, step[:-2])() if step.endswith("()") else getattr(found, step)
    return found


class _FormerModules:
    """pickle imports a name's module first, so each former module is an empty one that asks us."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        is_former = package == __package__ and module in _FORMER_MODULES
        return ModuleSpec(name, self) if is_former else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


sys.meta_path.append(_FormerModules())
