"""Mamba 2's gated norm, which takes the mean square of each group of channels."""

from typing import Any

from torch import Tensor

from kernel_loader.integrations.transformers.recurrent.states import Load


def gated_norm(load: Load, self: Any, x: Tensor, gate: Tensor) -> Any:
    norm, gated, settings = load("rms_norm"), load("silu_and_mul"), vars(self)
    size = settings["group_size"] if "group_size" in settings else x.shape[-1] // self.n_groups
    gates_last = settings.get("norm_before_gate")
    out = x if gates_last else gated(gate, x)
    if size == x.shape[-1]:
        out = norm(out, self.weight, self.variance_epsilon)
    else:
        out = norm(out.unflatten(-1, (-1, size)), None, self.variance_epsilon)
        out = out.flatten(-2) * self.weight
    return gated(gate, out) if gates_last else out
