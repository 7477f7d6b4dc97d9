"""Llama 4, whose own code runs every expert on every token, with zeros for those not chosen."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader._dispatch.ops import kernel
from kernel_loader._patching.libraries import Replacement
from kernel_loader._patching.products import has_own_hooks
from kernel_loader._patching.recording.programs import activation_of
from kernel_loader._patching.replacements import is_parametrized
from kernel_loader._stored import stored
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.extensions.core.modes import is_traced, watcher
from kernel_loader.extensions.core.torch_private import functorch_active, has_global_hooks
from kernel_loader.extensions.shared.products.activations import ACTIVATION_NAMES
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain, is_plain_beside
from kernel_loader.nn._stacks import QuantizedStack, Stack, StackHolder, child_name

_MODULE = "transformers.models.llama4.modeling_llama4"
_STACKS = ("gate_up_proj", "down_proj")
# The names in the code that we stand for. A release that changes them keeps its own.
_LAYER = "reshape hidden_dim router repeat shape transpose experts shared_expert add_ sum"
_EXPERTS = "view gate_up_proj shape hidden_size torch bmm chunk act_fn down_proj"


@stored
class QuantizedLlama4Experts(StackHolder):
    def forward(self, hidden_states: Tensor) -> Tensor:
        """Every expert has as many rows."""
        experts = next(iter(self._stacks().values())).experts
        rows = hidden_states.view(-1, self.hidden_size)
        each = rows.view(experts, -1, rows.shape[1]).shape[1]
        return _multiplied(self, rows, torch.arange(experts + 1, device=rows.device) * each)


def stacks_of(layer: Any) -> dict[str, Stack]:
    if not _is_experts(layer):
        return {}
    names = [name for name in _STACKS if layer._parameters.get(name) is not None]
    return {child_name(name): Stack(layer, name, True, QuantizedLlama4Experts) for name in names}


def llama4_replacement(stock: Any) -> Replacement | None:
    if not _has_code(stock, _LAYER):
        return None

    def forward(self: Any, hidden_states: Tensor) -> Any:
        if not _fits(self.experts, hidden_states):
            return stock.forward(self, hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        choices = getattr(self.router, "top_k", self.top_k)
        weights, ids = scores.topk(choices, dim=1)
        scaled = (x[:, None] * weights[..., None]).flatten(0, 1)
        rows, offsets, places = kernel("moe_dispatch")(scaled, ids.view(-1, 1), scores.shape[1])
        rows = _multiplied(self.experts, rows, offsets)
        routed = kernel("moe_combine")(rows, places.view_as(ids), torch.ones_like(weights))
        return self.shared_expert(x) + routed, logits

    return Replacement(forward, "moe_dispatch, grouped_linear, moe_combine")


def _multiplied(experts: Any, rows: Tensor, offsets: Tensor) -> Tensor:
    up, down = (_operand(experts, name) for name in _STACKS)
    product = kernel("grouped_linear")
    if activation := _activation(experts):
        inner = product(rows, up, offsets, None, activation, True)
    else:
        gate, other = product(rows, up, offsets).chunk(2, -1)
        inner = other * experts.act_fn(gate)
    out: Tensor = product(inner, down, offsets)
    return out


def _operand(experts: Any, name: str) -> Any:
    stack = experts._modules.get(child_name(name))
    weight = stack.operand() if isinstance(stack, QuantizedStack) else getattr(experts, name)
    return weight.mT if isinstance(weight, Tensor) else weight


def _activation(experts: Any) -> str | None:
    """One that a product can compute. Each gives 0 for 0, as an idle expert must."""
    is_watched = is_traced() or has_global_hooks()
    return None if is_watched else ACTIVATION_NAMES.get(activation_of(experts.act_fn))


def _fits(experts: Any, x: Any) -> bool:
    if watcher() or functorch_active() or not (is_plain(x) and x.dtype in NARROW_DTYPES):
        return False
    if not _is_experts(experts) or has_own_hooks(experts) or not _activation(experts):
        return False
    if not (x.is_cpu or isinstance(experts, StackHolder)) or autocast_dtype(x.device.type):
        return False
    return all(is_plain_beside(w, x) and w.dtype is x.dtype for w in experts._parameters.values())


def _is_experts(layer: Any) -> bool:
    if "forward" in vars(layer) or is_parametrized(layer):
        return False
    return isinstance(layer, QuantizedLlama4Experts) or _has_code(type(layer), _EXPERTS)


def _has_code(kind: Any, names: str) -> bool:
    forward = kind.forward
    is_theirs = getattr(forward, "__module__", None) == _MODULE
    return is_theirs and forward.__code__.co_names == tuple(names.split())
