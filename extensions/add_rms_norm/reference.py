"""`add_rms_norm` in plain torch."""

from torch import Tensor

from kernel_loader.extensions.norms.plain import rms_norm


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total
