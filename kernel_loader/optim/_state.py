"""The stored form of an optimizer's state: torch's, with a master weight where there is one.

Saved settings replace the constructor's, but `master_weights` and `capturable` are on if either has
them. Settings are stored as plain numbers or tensors, so that `weights_only=True` opens them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.optim import _settings

Group = dict[str, Any]
State = dict[str, Any]

# Kept in each parameter group, where torch's optimizers and checkpoint tools pass it through.
FORMAT_KEY, FORMAT = "kernel_loader_format", 1
MASTER = "master_param"


def with_gradients(group: Group) -> list[Any]:
    return [param for param in group["params"] if param.grad is not None]


def moment_dtype(param: Tensor, master_weights: bool) -> torch.dtype:
    """As the parameter's, but never float16, in which squared gradients underflow."""
    if param.dtype == torch.float16 or (master_weights and param.dtype == torch.bfloat16):
        return torch.float32
    return param.dtype


def has_master(param: Tensor, master_weights: bool) -> bool:
    return master_weights and param.dtype in (torch.bfloat16, torch.float16)


def new_step(count: float = 0.0) -> Tensor:
    return torch.tensor(count, dtype=torch.float32, device="cpu")


def bring_counts_to_host(saved: Mapping[str, Any]) -> None:
    """GradScaler moves them to the device. The optimizer's own states stay as they are."""
    for group in saved["param_groups"]:
        for key in () if group.get("capturable") else group["params"]:
            count = saved["state"].get(key, {}).get("step")
            if isinstance(count, Tensor) and not count.is_cpu and not count.is_meta:
                saved["state"][key] = saved["state"][key] | {"step": count.cpu()}


def check_outline(saved: Mapping[str, Any], groups: int) -> None:
    if lacking := [key for key in ("state", "param_groups") if key not in saved]:
        raise ValueError(f"state_dict lacks {' and '.join(lacking)}; it is not an optimizer's")
    if len(saved["param_groups"]) != groups:
        raise ValueError(
            f"state_dict has {len(saved['param_groups'])} parameter groups, "
            f"where the optimizer has {groups}"
        )


def restored_group(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Group:
    """The saved settings win. Those that torch's optimizers lack keep their present values."""
    if saved.get(FORMAT_KEY, FORMAT) != FORMAT:
        raise ValueError(
            f"state_dict has format {saved[FORMAT_KEY]}, and this release of kernel-loader "
            f"reads format {FORMAT}; upgrade it"
        )
    if len(saved["params"]) != len(current["params"]):
        raise ValueError(
            f"state_dict has a group of {len(saved['params'])} parameters, "
            f"where the optimizer has {len(current['params'])}"
        )
    master_weights = bool(saved.get("master_weights") or current["master_weights"])
    group = {**current, **saved, **_settings.plain(saved), "master_weights": master_weights}
    if current.get("capturable"):
        group["capturable"] = True
        if isinstance(rate := current["lr"], Tensor):  # a replay would not follow a number
            group["lr"] = torch.as_tensor(group["lr"], dtype=rate.dtype).to(rate.device, copy=True)
    return group


def restored_state(
    saved: Mapping[str, Any], param: Tensor, moments: Sequence[str], master_weights: bool
) -> State:
    """Copies in the parameter's layout. Unlike in torch, float32 is never rounded to half."""
    state = {key: value for key, value in saved.items() if value is not None}
    if "step" in state:
        state["step"] = new_step(float(state["step"]))
    if not has_master(param, master_weights):
        state.pop(MASTER, None)
    for key in state.keys() & {*moments, MASTER}:
        value = state[key]
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"state_dict has {key} as {found}, for a parameter of shape {tuple(param.shape)}"
            )
        dtype = moment_dtype(param, master_weights or value.dtype != param.dtype)
        if value.layout is torch.strided:
            state[key] = torch.empty_like(param, dtype=dtype).copy_(value.detach())
        else:  # SGD's momentum of sparse gradients
            state[key] = value.detach().to(param.device, dtype, copy=True)
    return state
