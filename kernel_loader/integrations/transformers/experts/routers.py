"""Routers on `linear` and `moe_route`, so that a replayed step need not leave native code.

The names in a router's code suggest a formula, and its values on samples must confirm it.
"""

import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader._dispatch.ops import kernel
from kernel_loader._patching.libraries import Replacement
from kernel_loader._patching.replacements import is_parametrized
from kernel_loader.extensions.core.autocast import autocast_dtype
from kernel_loader.extensions.core.modes import is_traced, wants_grad, watcher
from kernel_loader.extensions.core.torch_private import functorch_active
from kernel_loader.extensions.ops.experts.route import moe_route
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain

_WIDTH, _EXPERTS = 16, 24  # of the samples
_CORRECTION = "e_score_correction_bias"
_SETTINGS = dict(top_k=3, hidden_dim=_WIDTH, num_experts=_EXPERTS, num_group=4, topk_group=2)
_SETTINGS |= dict(routed_scaling_factor=3, norm_topk_prob=True)
# None of these has a threshold or an effect that a sample could miss.
_STEPS = (
    "torch nn F functional linear softmax sigmoid topk sum gather view reshape float float32 "
    "to type type_as dtype zeros_like scatter_ masked_fill unsqueeze expand bool"
)
_WORDS = {*_STEPS.split(), "weight", "bias", _CORRECTION, *_SETTINGS}


class _Formula(NamedTuple):
    names: frozenset[str]  # in its code
    normalizes: bool  # if `norm_topk_prob` is not among them
    # What is float32, whatever the dtype of the tokens.
    wide_product: bool = False
    wide_logits: bool = False
    wide_weights: bool = False

    def route(self, router: Any, x: Tensor, linear: Any, choose: Any) -> tuple[Tensor, ...]:
        names, weight = self.names, router.weight
        tokens = x.reshape(-1, x.shape[-1])
        if self.wide_product:
            tokens, weight = tokens.float(), weight.float()
        logits = linear(tokens, weight, router.bias if "bias" in names else None)
        weights, ids = choose(
            logits.float() if self.wide_weights else logits,
            router.top_k,
            "sigmoid" if "sigmoid" in names else "softmax",
            getattr(router, _CORRECTION) if _CORRECTION in names else None,
            *((router.num_group, router.topk_group) if "topk_group" in names else (1, 1)),
            bool(router.norm_topk_prob) if "norm_topk_prob" in names else self.normalizes,
            router.routed_scaling_factor if "routed_scaling_factor" in names else 1.0,
        )
        weights = weights if self.wide_weights else weights.to(x.dtype)
        return logits.float() if self.wide_logits else logits, weights, ids


def router_replacement(stock: Any) -> Replacement | None:
    names = frozenset(getattr(getattr(stock.forward, "__code__", None), "co_names", ()))
    if "topk" not in names or not names <= _WORDS or not _is_plain_code(stock.forward):
        return None
    if (formula := _confirmed(stock.forward, names)) is None:
        return None

    def forward(self: Any, x: Tensor) -> Any:
        if _fits(self, x, formula):
            try:
                return formula.route(self, x, kernel("linear"), kernel("moe_route"))
            except (TypeError, ValueError):  # settings or shapes that its own code must judge
                pass
        return stock.forward(self, x)

    return Replacement(forward, "linear, moe_route")


def _is_plain_code(function: Any) -> bool:
    """With no number but what `moe_route` adds to a divisor, and no other argument."""
    numbers = {each for each in function.__code__.co_consts if type(each) is float}
    if not function.__module__.startswith("transformers.models.") or numbers - {1e-20}:
        return False
    return not function.__closure__ and len(inspect.signature(function).parameters) == 2


def _fits(router: Any, x: Any, formula: _Formula) -> bool:
    """Not in training, where a pass that is computed again must break ties in the same way."""
    if router.training or is_traced() or watcher() or functorch_active() or is_parametrized(router):
        return False
    for tensor in (x, *router._parameters.values(), *router._buffers.values()):
        if not (is_plain(tensor) and tensor.is_cpu and tensor.dtype in NARROW_DTYPES):
            return False
        if wants_grad(tensor):
            return False
    is_flattened = x.dim() > 2 and "hidden_dim" in formula.names and x.is_contiguous()
    return (x.dim() == 2 or is_flattened) and autocast_dtype("cpu") is None


def _confirmed(forward: Any, names: frozenset[str]) -> _Formula | None:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") / 2

    x, tensors = draw(9, _WIDTH), dict(weight=draw(_EXPERTS, _WIDTH), bias=draw(_EXPERTS))
    tensors[_CORRECTION] = draw(_EXPERTS) - 1
    routers = [
        SimpleNamespace(**_SETTINGS | tensors | changes)
        for changes in (
            {},
            {"norm_topk_prob": False, "top_k": 2},
            {"num_group": 1, "topk_group": 1},
        )
    ]
    narrow = SimpleNamespace(**_SETTINGS, **{name: t.bfloat16() for name, t in tensors.items()})
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            logits, weights, _ = forward(narrow, x.bfloat16())
            wide = [not torch.equal(logits, logits.bfloat16().to(logits.dtype))]
            wide += [each.dtype is torch.float32 for each in (logits, weights)]
            formulas = (_Formula(names, normalizes, *wide) for normalizes in (True, False))
            return next((f for f in formulas if _agrees(f, forward, routers, x)), None)
    except Exception:  # foreign code, which may refuse the stand-in in any way
        return None


def _agrees(formula: _Formula, forward: Any, routers: list[Any], x: Tensor) -> bool:
    def spread(logits: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """Whatever the order of the choices."""
        return torch.cat([logits, torch.zeros_like(logits).scatter(1, ids, weights)])

    for router in routers:
        ours = formula.route(router, x, torch.nn.functional.linear, moe_route)
        if not torch.allclose(spread(*ours), spread(*forward(router, x)), 1e-5, 1e-7):
            return False
    return True
