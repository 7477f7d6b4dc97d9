"""The launches on the CPU: many tensors go to one native call, as the table that table.h reads."""

from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.ops.optimizers import layouts, widened
from kernel_loader.extensions.ops.optimizers.checks import check_device_settings
from kernel_loader.extensions.runtime.native import NativeLibrary

_DTYPE_CODES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
_DTYPE_CELLS = {dtype: layouts.packed([code]) for dtype, code in _DTYPE_CODES.items()}


class Step:
    def __init__(self, library: NativeLibrary) -> None:
        self._kernel: Any = library.forward

    def forward(
        self,
        device_lr: Tensor | None,
        device_grad_scale: Tensor | None,
        found_inf: Tensor | None,
        **inputs: Any,
    ) -> None:
        roles, counts = layouts.roles_of(inputs), inputs.get("device_steps")
        layouts.check_lists(roles)
        if counts:
            check_device_settings(inputs["params"], {"device_steps": counts})
        if found_inf is not None and found_inf.item():
            return
        if device_lr is not None:
            inputs["lr"] *= device_lr.item()
        if device_grad_scale is not None:
            inputs["grad_factor"] *= device_grad_scale.double().reciprocal().item()
        for place, turn in enumerate(layouts.turns(roles, one_by_one=bool(counts))):
            if "step" in inputs:
                step = inputs["step"] + (counts[place].item() if counts else 0)
                pair = widened.corrections(step, (inputs["beta1"], inputs["beta2"]))
                inputs["correction1"], inputs["correction2"] = pair
            scalars = {name: inputs[name] for name in self._kernel.fields if name in inputs}
            with layouts.flattened(turn) as flat:
                self._kernel(table=_table_of(flat), **scalars)


class GradNorm:
    def __init__(self, library: NativeLibrary) -> None:
        self._kernel = library.forward

    def forward(self, grads: list[Tensor], norm_type: float, norm: Tensor) -> None:
        if norm_type != 2:
            raise ValueError(f"norm_type is {norm_type}; this kernel needs 2")
        layouts.check_lists([grads])
        flat = layouts.in_any_order(grads)
        self._kernel(table=_table_of([flat]), norm=norm)


def _table_of(roles: layouts.Roles) -> Tensor:
    """The tensors must be flat, and must outlive the table."""
    cells = bytearray(layouts.packed((0, *layouts.sizes_of(roles[0]))))
    absent = bytes(len(cells))
    for tensors in roles:
        if tensors:
            cells += _DTYPE_CELLS[tensors[0].dtype] + layouts.packed(layouts.addresses_of(tensors))
        else:
            cells += absent
    return torch.frombuffer(cells, dtype=torch.int64).view(len(roles) + 1, -1)
