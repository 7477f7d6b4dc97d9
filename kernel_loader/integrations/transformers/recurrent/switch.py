"""A layer runs its own code, with our convolution and scan in place of its module's helpers."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module

from kernel_loader._dispatch.ops import kernel
from kernel_loader._patching.libraries import Forward, Replacement
from kernel_loader._patching.replacements import is_parametrized
from kernel_loader._patching.scope import with_globals
from kernel_loader.extensions.core.modes import is_traced, watcher
from kernel_loader.extensions.core.torch_private import functorch_active
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.integrations.transformers.layers.attention import _is_kernelized
from kernel_loader.integrations.transformers.layers.code import bare_forward
from kernel_loader.integrations.transformers.recurrent import trials
from kernel_loader.integrations.transformers.recurrent.choice import (
    SILU_NAMES,
    fits,
    packed_bounds,
    serves,
)
from kernel_loader.integrations.transformers.recurrent.delta import delta_layer
from kernel_loader.integrations.transformers.recurrent.norms import gated_norm
from kernel_loader.integrations.transformers.recurrent.states import convolved, scanned
from kernel_loader.nn._fit import is_usual_eps
from kernel_loader.nn._torch_serves import torch_serves

_CONV, _SCAN = "causal_conv1d_forward", "mamba2_scan_forward"
_CHUNKED_DELTA, _WHOLE_MIXER = "torch_chunk_gated_delta_rule", "mamba2_split_conv1d_scan_combined"
# All that we stand in for. A user may replace any.
_HELPERS = (
    *(_CONV, "causal_conv1d_fn", "causal_conv1d_update"),
    *(_SCAN, "mamba2_chunk_scan", "mamba2_selective_state_update", _WHOLE_MIXER),
    *(_CHUNKED_DELTA, "torch_recurrent_gated_delta_rule"),
)


def mixer_replacement(stock: Any) -> Replacement | None:
    function, old_keywords, children = _own_code(stock)
    if function is None or not trials.convolves((module := function.__globals__).get(_CONV)):
        return None
    words, ops = function.__code__.co_names, ["causal_conv1d"]
    scope = {
        _CONV: functools.partial(_conv, module[_CONV], _has_library(module, "causal_conv1d_fn"))
    }
    if _SCAN in words and trials.scans(module.get(_SCAN)):
        has_library = _has_library(module, "mamba2_chunk_scan")
        scope[_SCAN] = functools.partial(_scan, module[_SCAN], has_library)
        if _WHOLE_MIXER in words:
            scope[_WHOLE_MIXER] = functools.partial(_whole_mixer, module[_WHOLE_MIXER], has_library)
        ops.append("selective_scan")
    code: Forward = with_globals(function, scope)
    if _CHUNKED_DELTA in words and trials.is_delta_layer(stock, function):
        code = functools.partial(_delta, code, _has_library(module, _CHUNKED_DELTA))
        ops.append("gated_delta_rule")
    helpers = [(name, module[name]) for name in _HELPERS if name in module]

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        if _is_watched() or not old_keywords.isdisjoint(keywords) or _is_kernelized(self):
            return stock.forward(self, *args, **keywords)
        is_own = all(module.get(name) is helper for name, helper in helpers)
        if not is_own or any(_is_managed(self._modules.get(name)) for name in children):
            return stock.forward(self, *args, **keywords)
        return code(self, *args, **keywords)

    return Replacement(forward, ", ".join(ops), True)


def norm_replacement(stock: Any) -> Replacement | None:
    if not trials.is_gated_norm(stock):
        return None

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        if len(args) == 2 and not (keywords or _is_watched()) and _fits_norm(self, *args):
            return gated_norm(kernel, self, *args)
        return stock.forward(self, *args, **keywords)

    return Replacement(forward, "silu_and_mul, rms_norm", True)


def _conv(
    stock: Callable[..., Any],
    has_library: bool,
    conv1d: Any,
    hidden_states: Any,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **keywords: Any,
) -> Any:
    if fits(hidden_states) and hidden_states.dim() == 3 and keywords.get("dilation", 1) == 1:
        x, packed = hidden_states.mT, keywords.get("seq_idx") is not None
        is_usual = _fits_conv(conv1d, x, activation) and x.stride(2) == 1
        is_usual = is_usual and not (packed and state_idx) and keywords.get("cu_seqlens") is None
        if is_usual and serves("causal_conv1d", x, cache, layer_idx, packed, has_library):
            bounds = packed_bounds(x, keywords) if packed else None
            if not packed or bounds is not None:
                given = cache, layer_idx, activation, state_idx, bounds
                return convolved(kernel, conv1d, x, *given).mT
    keywords.update(activation=activation, state_idx=state_idx)
    return stock(conv1d, hidden_states, cache, layer_idx, **keywords)


def _scan(
    stock: Callable[..., Any],
    has_library: bool,
    mixer: Any,
    x: Any,
    B: Any,
    C: Any,
    dt: Any,
    cache: Any,
    **keywords: Any,
) -> Any:
    packed = keywords.get("seq_idx") is not None
    is_usual = fits(x, B, C, dt, mixer.A_log, mixer.D, mixer.dt_bias)
    is_usual = is_usual and x.dtype is B.dtype is C.dtype and keywords.get("cu_seqlens") is None
    if is_usual and serves("selective_scan", x, cache, mixer.layer_idx, packed, has_library):
        bounds = packed_bounds(x, keywords) if packed else None
        if not packed or bounds is not None:
            return scanned(kernel, mixer, x, B, C, dt, cache, bounds)
    return stock(mixer, x, B, C, dt, cache, **keywords)


def _whole_mixer(stock: Any, has_library: bool, x: Tensor, *args: Any, **keywords: Any) -> Any:
    """Without mamba_ssm it only refuses packed sequences. With it, it cannot multiply blocks."""
    is_quantized = isinstance(keywords.get("outproj_weight"), QuantizedWeight)
    return stock(x, *args, **keywords) if has_library and not (x.is_cpu or is_quantized) else None


def _delta(
    code: Forward,
    has_library: bool,
    self: Any,
    hidden_states: Any,
    cache: Any = None,
    attention_mask: Any = None,
    **keywords: Any,
) -> Any:
    x = hidden_states
    packed = keywords.get("cu_seq_lens_q") is not None or keywords.get("seq_idx") is not None
    is_usual = fits(x, self.A_log, self.dt_bias) and x.dim() == 3 and "dilation" not in keywords
    is_usual = is_usual and _fits_conv(self.conv1d, x, self.activation)
    if is_usual and serves("gated_delta_rule", x, cache, self.layer_idx, packed, has_library):
        bounds = packed_bounds(x, keywords) if packed else None
        if not packed or bounds is not None:
            return delta_layer(kernel, self, x, cache, attention_mask, bounds)
    return code(self, x, cache, attention_mask, **keywords)


def _fits_conv(conv1d: Any, x: Tensor, activation: Any) -> bool:
    return activation in (None, *SILU_NAMES) and fits(x, conv1d.weight, conv1d.bias)


def _fits_norm(norm: Any, x: Any, gate: Any) -> bool:
    if gate is None or is_parametrized(norm) or not fits(x, gate, weight := norm.weight):
        return False
    is_alike = x.dtype is gate.dtype is weight.dtype and x.shape == gate.shape
    if not (is_alike and weight.shape == x.shape[-1:] and is_usual_eps(norm.variance_epsilon)):
        return False
    return not torch_serves("silu_and_mul", x)


def _is_watched() -> bool:
    return bool(is_traced() or watcher() or functorch_active())


def _is_managed(child: Module | None) -> bool:
    """By accelerate, whose hook the stock wrapper runs, or by a parametrization."""
    return child is None or "_hf_hook" in child.__dict__ or is_parametrized(child)


def _has_library(module: dict[str, Any], name: str) -> bool:
    """In doubt it has, and so keeps its own code on a GPU."""
    function = trials.function_in(module.get(name))
    if not inspect.isfunction(function):
        return True
    return bool(inspect.getclosurevars(function).nonlocals.get("is_new_implementation", True))


def _own_code(stock: Any) -> tuple[Any, frozenset[str], list[str]]:
    """As `bare_forward`, and the children whose hooks `force_accelerate_hooks` would run."""
    function, children = stock.forward, []
    if function.__code__.co_name == "new_forward":  # of `kernels`
        function = getattr(function, "__wrapped__", function)
    if "child_module_names" in function.__code__.co_freevars:
        children = inspect.getclosurevars(function).nonlocals["child_module_names"]
        function = function.__wrapped__
    return *bare_forward(SimpleNamespace(forward=function, __module__=stock.__module__)), children
