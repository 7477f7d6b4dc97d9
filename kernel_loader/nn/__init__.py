"""torch's layers, with its arguments and state-dict keys, running on the loader's kernels."""

from kernel_loader.nn._layers import LayerNorm, Linear, RMSNorm

__all__ = ["LayerNorm", "Linear", "RMSNorm"]
