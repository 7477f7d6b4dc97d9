"""`sgd_step` through our CPU kernel."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.optimizer_step.table import define_step
from kernel_loader.extensions.optimizer_step.widened import grad_factor

LIBRARY = NativeLibrary()
_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "nesterov")
_step = define_step(LIBRARY, "sgd_step", ("momentum_buffers",), ("grad_factor", *_SETTINGS))


def sgd_step(params: list[Tensor], grads: list[Tensor], **options: Any) -> None:
    factor = grad_factor(options.get("maximize", False), options.get("grad_scale", 1.0))
    settings = [float(options.get(name, 0.0)) for name in _SETTINGS]
    _step(params, grads, options.get("masters"), options.get("momentum_buffers"), factor, *settings)
