"""Steps through torch's own optimizers, for what they take and our ops do not.

That is a complex parameter, a subclass that intercepts operators, a sparse gradient in SGD, a
parameter listed twice, a setting that the ops refuse, or `differentiable=True`. A step that we
refuse changes nothing, but an error in torch's code may leave a step half done.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from kernel_loader.extensions.ops.optimizers.checks import HALF_DTYPES
from kernel_loader.optim import _state
from kernel_loader.optim._state import Group, State

# Takes the group, then each parameter's weights, gradient and state.
Update = Callable[[Group, list[Tensor], list[Tensor], list[State]], None]


def step(
    update: Update, group: Group, states: Mapping[Tensor, State], grad_scale: Tensor | None
) -> None:
    """Update the parameters that `states` has: as often as the group lists each, as torch does."""
    working = {param: _working_weights(param, state) for param, state in states.items()}
    params = [param for param in group["params"] if param in states]
    grads = []
    for param in params:
        assert param.grad is not None
        grad = param.grad if working[param] is param else param.grad.float()
        grads.append(grad if grad_scale is None else grad / grad_scale.to(grad.device))
    update(group, [working[p] for p in params], grads, [states[p] for p in params])
    for param, weights in working.items():
        if weights is not param:
            param.copy_(weights)


def adam_update(
    group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]
) -> None:
    capturable = group.get("capturable", False) and not any(w.is_cpu for w in weights)
    if capturable:
        for weight, state in zip(weights, states, strict=True):
            state["step"] = state["step"].to(weight.device)
    (adamw if group["decoupled_weight_decay"] else adam)(
        weights,
        grads,
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
        [state["step"] for state in states],
        foreach=group.get("foreach") or (None if capturable else False),
        capturable=capturable,
        differentiable=group.get("differentiable", False),
        has_complex=any(weight.is_complex() for weight in weights),
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **_picked(group, "amsgrad", "lr", "weight_decay", "eps", "maximize"),
    )


def sgd_update(
    group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]
) -> None:
    buffers = [state.get("momentum_buffer") for state in states]
    sgd(
        weights,
        grads,
        buffers,
        has_sparse_grad=any(grad.is_sparse for grad in grads),
        foreach=bool(group.get("foreach")),
        **_picked(group, "lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"),
    )
    for state, buffer in zip(states, buffers, strict=True):
        if buffer is not None:
            state["momentum_buffer"] = buffer


def _working_weights(param: Tensor, state: State) -> Tensor:
    """torch wants weights in the dtype of their moments."""
    if param.dtype not in HALF_DTYPES:
        return param
    if (master := state.get(_state.MASTER)) is not None:
        # A weight that was changed since the last step overrules its master.
        master.copy_(torch.where(master.to(param.dtype) == param, master, param))
        return master  # type: ignore[no-any-return]
    return param.to(state.get("exp_avg", param).dtype)


def _picked(group: Group, *names: str) -> dict[str, Any]:
    return {name: group[name] for name in names}
