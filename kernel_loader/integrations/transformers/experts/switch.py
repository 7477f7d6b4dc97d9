"""Switching mixture-of-experts layers to our kernels and back, and which calls they serve."""

import inspect
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel
from transformers.integrations import moe

from kernel_loader._patching.libraries import outermost
from kernel_loader._patching.recording.record import code_class
from kernel_loader.extensions.core.arguments import INDEX_DTYPES
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.extensions.core.indices import OutOfRange
from kernel_loader.extensions.core.modes import is_traced, wants_grad, watcher
from kernel_loader.extensions.core.torch_private import (
    constant_result,
    dispatch_modes,
    functorch_active,
)
from kernel_loader.integrations.transformers.configs import (
    EXPERTS,
    NAME,
    own_configs,
    require_field,
)
from kernel_loader.integrations.transformers.experts.forward import (
    Projection,
    fused_gate,
    projections,
    run_apart,
    run_grouped,
    run_together,
)
from kernel_loader.integrations.transformers.probing import require
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain, is_plain_beside
from kernel_loader.nn._stacks import StackHolder

_INTERNALS = (
    "ALL_EXPERTS_FUNCTIONS ExpertsInterface _default_apply_gate _grouped_linear "
    "get_best_experts_implementation"
)
require(*(f"transformers.integrations.moe:{name}" for name in _INTERNALS.split()))
require_field(EXPERTS)

_FLAGS = ("_is_expert_parallel", "has_bias", "has_gate", "has_post_expert_norm", "is_transposed")
_FORMER_EXPERTS = "_kernel_loader_former_experts"  # pickles hold this name
_IN_PLAIN_TORCH = (None, "auto", "eager", "grouped_mm", "batched_mm")
_GPUS = ("cuda",)
# Up to this many rows for each expert, one call for all of them beats one for each.
_ROWS_TOGETHER = {"cpu": 128, "cuda": 16}


def register_experts() -> None:
    moe.ExpertsInterface.register(NAME, experts)


def switch_experts(model: Module) -> None:
    """Layers that share a config switch together, so one that cannot holds back the rest."""
    register_experts()
    layers: list[Any] = [layer for layer in model.modules() if is_experts(layer)]
    if missing := [flag for layer in layers for flag in _FLAGS if not hasattr(layer, flag)]:
        raise ImportError(f"a layer of experts has no {missing[0]}")
    models = list(outermost(model, PreTrainedModel))
    inside = {module for each in models for module in each.modules()}
    for owner in (*models, *(layer for layer in layers if layer not in inside)):
        own_configs(owner)
    held_back = {id(layer.config) for layer in layers if _why_not_switched(layer)}
    formers = [(layer, layer.config._experts_implementation) for layer in layers]
    for layer, former in formers:
        if former != NAME and id(layer.config) not in held_back:
            vars(layer)[_FORMER_EXPERTS] = former
            setattr(layer.config, EXPERTS, NAME)


def forget_former_experts(model: Module) -> None:
    for layer in model.modules():
        if _FORMER_EXPERTS in vars(layer):
            config: Any = layer.config
            former = vars(layer).pop(_FORMER_EXPERTS)
            if config._experts_implementation == NAME:  # in a pickle of 0.1.0
                setattr(config, EXPERTS, former)


def experts_status(module: Module) -> str | None:
    layer: Any = module
    if not is_experts(layer):
        return None
    if not all(hasattr(layer, flag) for flag in _FLAGS):
        return f"left alone: {why_not_ours(layer)}"
    if isinstance(layer, StackHolder):
        return f"{_ops(layer, 'grouped_linear')}, in {layer._formats()}"
    reason = _why_not_switched(layer) or _why_not_served(layer)
    reason = reason or _why_not_multiplied(*projections(layer))
    if not reason and (name := layer.config._experts_implementation) != NAME:
        reason = f'its experts_implementation is "{name}"'
    is_on_a_gpu = not reason and projections(layer)[0].weight.device.type in _GPUS
    if is_on_a_gpu and _former_name(layer) == "batched_mm":
        reason = 'on a GPU, "batched_mm" has no rows to sort'
    if reason:
        return f"left alone: {reason}"
    keeps_products = is_on_a_gpu and _former_name(layer) != "eager"
    return _ops(layer) if keeps_products else _ops(layer, "grouped_linear", "linear")


def _ops(layer: Any, *products: str) -> str:
    return ", ".join(("moe_dispatch", *products, *(fused_gate(layer) or ())[:1], "moe_combine"))


def experts(layer: Any, *args: Any, **keywords: Any) -> Any:
    """What `ExpertsInterface` calls. A call that ours would not treat alike is handed over."""
    is_watched = is_traced() or watcher() or functorch_active()
    if not (is_watched or keywords or len(args) != 3 or _why_not_served(layer)):
        up, down = projections(layer)
        if not _why_not_multiplied(up, down) and _fits(layer, up, *args):
            out = _run(layer, up, down, *args)
            if out is not None:
                return out
    return _former(layer)(layer, *args, **keywords)


def _run(layer: Any, up: Projection, down: Projection, x: Any, ids: Any, weights: Any) -> Any:
    """None if an id names no expert: what that means is up to the former implementation.

    On a GPU the products stay of the former kind, so no wait for the device is added.
    """
    name = _former_name(layer) if x.device.type in _GPUS else "eager"
    if name == "auto":
        name = moe.get_best_experts_implementation(layer, x, ids)
    trains = any(map(wants_grad, (x, up.weight, up.bias, down.weight, down.bias)))
    is_small = not trains and ids.numel() <= _ROWS_TOGETHER[x.device.type] * up.experts
    run = run_grouped if name != "eager" else run_together if is_small else run_apart
    if name == "batched_mm" or (run is not run_together and dispatch_modes()):
        return None
    if name == "eager" and not ids.is_cpu and ((ids < 0) | (ids >= up.experts)).any():
        return None
    try:
        return run(layer, up, down, x, ids, weights)
    except OutOfRange:
        return None


def why_not_ours(layer: Any) -> str | None:
    """Why our ops could never stand for its code."""
    if not all(hasattr(layer, flag) for flag in _FLAGS):
        return "it does not fit this release of transformers"
    stock = layer._float_class if isinstance(layer, StackHolder) else code_class(layer)
    if not _dispatches(inspect.unwrap(stock.forward, stop=_dispatches)):
        return "it has code of its own"
    if "forward" in vars(layer):
        return "another tool wraps it"
    return _why_not_switched(layer) or _why_not_served(layer)


def is_experts(layer: Any) -> bool:
    return "config" in vars(layer) and _dispatcher(type(layer)) is not None


def _why_not_switched(layer: Any) -> str | None:
    name = layer.config._experts_implementation
    forward = _dispatcher(type(layer))
    if (
        inspect.getclosurevars(forward).nonlocals["experts_interface"]
        is not moe.ALL_EXPERTS_FUNCTIONS
    ):
        return "it has implementations of its own, as quantized experts do"
    if name != NAME and name not in _IN_PLAIN_TORCH:
        return f'its experts_implementation is "{name}"'
    if name == "eager" and getattr(layer.config, "model_type", None) == "openai_privacy_filter":
        return "its own code multiplies in float32, whatever the dtype"
    return None


def _why_not_served(layer: Any) -> str | None:
    if layer._is_expert_parallel:
        return "its experts are spread over several processes"
    if "parametrizations" in layer._modules:  # each read of such a weight computes it anew
        return "its weights are parametrized"
    return None


def _why_not_multiplied(up: Projection, down: Projection) -> str | None:
    for tensor in (up.weight, up.bias, down.weight, down.bias):
        if tensor is None:
            continue
        if not is_plain(tensor):
            return "its weights are not plain tensors"
        if tensor.device != up.weight.device or tensor.device.type not in ("cpu", *_GPUS):
            return "its weights are not on the CPU or on one GPU"
        if tensor.dtype is not up.weight.dtype or tensor.dtype not in NARROW_DTYPES:
            return "its weights are not all float32, bfloat16 or float16"
    if up.weight.dim() != 3 or down.weight.dim() != 3 or not up.weight.numel():
        return "its weights are not a stack of matrices"
    return None


def _fits(layer: Any, up: Projection, x: Any, ids: Any, weights: Any) -> bool:
    if not (is_plain_beside(x, up.weight) and is_plain_beside(ids, x)):
        return False
    if not (is_plain_beside(weights, x) and x.dim() == ids.dim() == 2):
        return False
    dtype, sizes = up.weight.dtype, up.weight.shape
    # Under autocast, some implementations lower the weights and others raise the tokens.
    if x.dtype is not dtype or autocast_dtype(x.device.type) not in (None, dtype):
        return False
    if ids.dtype not in INDEX_DTYPES or weights.dtype not in NARROW_DTYPES:
        return False
    if x.shape != (ids.shape[0], sizes[1 if layer.is_transposed else 2]):
        return False
    return bool(weights.shape == ids.shape and ids.numel())


def _former_name(layer: Any) -> str:
    # It has none if it was built from a patched model's config.
    return getattr(layer, _FORMER_EXPERTS, "auto") or "eager"


def _former(layer: Any) -> Any:
    if (name := _former_name(layer)) == "eager":
        return getattr(_EagerForwards, _file_eager_forward(type(layer)))
    return moe.ALL_EXPERTS_FUNCTIONS[name]


class _EagerForwards:
    """As attributes, since torch.compile can neither unwrap one nor take one as a constant."""


@constant_result
def _file_eager_forward(kind: type) -> str:
    forward = _dispatcher(kind)
    while _dispatches(forward):  # a subclass may have been decorated again
        forward = forward.__wrapped__
    name = f"forward_{id(forward)}"
    if not hasattr(_EagerForwards, name):
        setattr(_EagerForwards, name, forward)
    return name


def _dispatcher(kind: type) -> Any:
    """The `forward` that `use_experts_implementation` gave this class, if any."""
    for base in kind.__mro__:
        forward = vars(base).get("forward")
        while forward is not None and not _dispatches(forward):
            forward = getattr(forward, "__wrapped__", None)
        if forward is not None:
            return forward
    return None


def _dispatches(function: Any) -> bool:
    return inspect.isfunction(function) and "experts_interface" in function.__code__.co_freevars
