"""Optimizers that update all parameters in one fused pass, and gradient clipping."""

from kernel_loader.optim._clip import clip_grad_norm_
from kernel_loader.optim._optimizers import FusedAdam, FusedAdamW, FusedLAMB, FusedSGD

__all__ = ["FusedAdam", "FusedAdamW", "FusedLAMB", "FusedSGD", "clip_grad_norm_"]

# A pickled optimizer names its class, and must not depend on our private modules.
for _name in __all__:
    globals()[_name].__module__ = __name__
