"""What of a step stays on an accelerator, so that it waits for nothing and can be captured.

On NVIDIA and AMD GPUs that is a tensor `lr` and `GradScaler`'s values, which are then not checked
for NaN. Only SGD's first scaled step with dampening waits. Other devices read them on the host,
unless `capturable` is set. In a captured step, settings that are numbers keep their values.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.core.waiting import is_stream_capturing
from kernel_loader.optim._state import Group, with_gradients

# Their kernels read settings from memory at no cost. Elsewhere that takes more passes over the
# weights than one wait is worth, so only `capturable` asks for it.
_READ_SETTINGS_FREELY = ("cuda",)


class Scaling(NamedTuple):
    """What GradScaler has left on the optimizer, if anything."""

    grad_scale: Any
    found_inf: Any


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and not is_on_host(value)


def keeps_settings(group: Group, params: Sequence[Tensor]) -> bool:
    """Whether the settings that are on a device are to stay there."""
    if any(map(is_on_host, params)):
        return False
    if group.get("capturable"):
        return True
    return all(device.type in _READ_SETTINGS_FREELY for device in {p.device for p in params})


def may_skip(groups: Iterable[Group], scaling: Scaling) -> bool:
    """Whether `found_inf` may be left to the device."""
    if not is_on_device(scaling.found_inf):
        return False
    return all(keeps_settings(group, with_gradients(group)) for group in groups)


def staying_settings(group: Group, scaling: Scaling) -> dict[str, Tensor]:
    """By the ops' names for them."""
    given = {
        ("lr", "device_lr"): group["lr"],
        ("grad_scale", "device_grad_scale"): scaling.grad_scale,
        ("found_inf", "found_inf"): scaling.found_inf,
    }
    staying = {}
    for (name, argument), value in given.items():
        if is_on_device(value):
            if value.numel() != 1:
                raise ValueError(f"{name} has {value.numel()} elements; it must have one")
            staying[argument] = value.detach().reshape(())
    return staying


def placed_for(param: Tensor, settings: dict[str, Tensor]) -> dict[str, Tensor]:
    """On the parameter's device, in the dtypes that the ops take."""
    wide = torch.promote_types(param.dtype, torch.float32)
    return {
        name: value.to(param.device, wide if name == "device_lr" else torch.float32)
        for name, value in settings.items()
    }


def count_beside(param: Tensor, count: Tensor | None) -> Tensor:
    """A step count on the parameter's device: this one, if it is there."""
    if count is None or is_on_host(count):  # a fill does not wait, as a copy would
        start = 0.0 if count is None else count.item()
        return torch.full((), start, dtype=torch.float32, device=param.device)
    return count.to(param.device, torch.float32)


def is_capturing(groups: Iterable[Group]) -> bool:
    kinds = {param.device.type for group in groups for param in group["params"][:1]}
    if torch.cuda.is_initialized():
        kinds.add("cuda")
    return any(map(is_stream_capturing, kinds - {"cpu"}))


def capture_error(cause: str) -> RuntimeError:
    return RuntimeError(f"this step cannot be captured in a graph: {cause}")
