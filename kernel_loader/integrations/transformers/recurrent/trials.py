"""Whether transformers' code still computes what ours does, on tiny layers and the references."""

import functools
import inspect
import math
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.cache_utils import Cache, LinearAttentionLayer

from kernel_loader._patching.scope import with_globals
from kernel_loader.extensions import builtin_ops
from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.integrations.transformers.recurrent.delta import JOINT_PROJECTION, delta_layer
from kernel_loader.integrations.transformers.recurrent.norms import gated_norm
from kernel_loader.integrations.transformers.recurrent.states import convolved, scanned

Function = Callable[..., Any]

_KEPT = ("conv_states", "recurrent_states", "has_previous_state", "cumulative_length_linear")
_FAULTS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def function_in(helper: Any) -> Any:
    """`kernels` wraps a function in a module."""
    if isinstance(helper, Module):
        cells = inspect.getclosurevars(type(helper).forward).nonlocals.values()
        return next(filter(inspect.isfunction, cells), None)
    return helper


def convolves(helper: Any) -> bool:
    def stock(x: Tensor, cache: Cache) -> Any:
        return _in_torch(helper)(_conv(16), x.mT, cache, 0, activation="silu").mT

    return _agree(stock, lambda x, cache: convolved(_reference, _conv(16), x, cache, 0, "silu"))


def scans(helper: Any) -> bool:
    mixer = SimpleNamespace(num_heads=4, head_dim=2, n_groups=2, ssm_state_size=1, layer_idx=0)
    mixer.A_log, mixer.D, mixer.dt_bias = _values(3, 4)
    mixer.time_step_limit, mixer.chunk_size, mixer.intermediate_size = (0.5, 1.0), 2, 8

    def run(scan: Function, x: Tensor, cache: Cache) -> Any:
        cache.update_conv_state(x.mT, 0, conv_kernel_size=2)  # which tells it that it has a past
        return scan(mixer, *x.split([8, 2, 2, 4], -1), cache)

    scan, ours = lambda *args: _in_torch(helper)(*args), functools.partial(scanned, _reference)
    return _agree(functools.partial(run, scan), functools.partial(run, ours))


def is_delta_layer(kind: Any, forward: Any) -> bool:
    widths = {"in_proj_qkv": 20, "in_proj_z": 12, "in_proj_b": 4, "in_proj_a": 4}
    if JOINT_PROJECTION in forward.__code__.co_names:
        widths = {JOINT_PROJECTION: 32, "in_proj_ba": 8}
    own = vars(layer := kind.__new__(kind))
    own.update({name: _values(16, width).__rmatmul__ for name, width in widths.items()})
    own.update(num_k_heads=2, head_k_dim=2, key_dim=4, num_v_heads=4, head_v_dim=3, value_dim=12)
    own.update(conv1d=_conv(20), activation="silu", layer_idx=0, out_proj=torch.sin, norm=torch.sub)
    own["A_log"], own["dt_bias"] = _values(2, 4)
    return _agree(
        lambda x, cache: _in_torch(forward)(layer, x, cache, x[..., 0] > -0.5),
        lambda x, cache: delta_layer(_reference, layer, x, cache, x[..., 0] > -0.5),
    )


def is_gated_norm(kind: Any) -> bool:
    words = kind.forward.__code__.co_names
    settings: list[dict[str, Any]] = [{"group_size": 4}]
    if "group_size" not in words:
        settings = [{"n_groups": 4, "norm_before_gate": last} for last in (False, True)]

    def each(norm: Function, x: Tensor, _: Cache) -> list[Tensor]:
        layers = [SimpleNamespace(weight=_values(16), variance_epsilon=0.1, **s) for s in settings]
        return [norm(layer, x, x.flip(2)) for layer in layers]

    ours = functools.partial(gated_norm, _reference)
    return _agree(functools.partial(each, kind.forward), functools.partial(each, ours))


def _agree(stock: Function, ours: Function) -> bool:
    try:
        with torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
            with without_autocast("cpu"):
                found, expected = _history(ours), _history(stock)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    except _FAULTS:
        return False
    return True


def _history(run: Function) -> list[Any]:
    """A prompt, a step, several tokens, and then some of which the last is taken back."""
    cache = Cache(layers=[LinearAttentionLayer()])
    found = [run(_values(2, length, 16), cache) for length in (3, 1, 2)]
    cache.activate_past_recording(recurrent_states_to_keep=2)
    found.append(run(_values(2, 3, 16), cache))
    cache.crop(-1)
    return [found, *(getattr(cache.layers[0], name) for name in _KEPT)]


def _in_torch(helper: Any) -> FunctionType:
    """Past the wrappers, which would look for a library and warn that there is none."""
    function = inspect.unwrap(function_in(helper))
    scope = function.__globals__
    wrapped = (
        name
        for name in function.__code__.co_names
        if isinstance(scope.get(name), Module) or hasattr(scope.get(name), "__wrapped__")
    )
    return with_globals(function, {name: _in_torch(scope[name]) for name in wrapped})


def _reference(op: str) -> Function:
    return builtin_ops()[op]._contract().reference


def _conv(channels: int) -> Any:
    return SimpleNamespace(weight=_values(channels, 1, 4), bias=_values(channels), kernel_size=(4,))


def _values(*shape: int) -> Tensor:
    steps = torch.arange(math.prod(shape), dtype=torch.float32, device="cpu")
    return (steps.square() * 0.37 + len(steps)).sin().view(shape)
