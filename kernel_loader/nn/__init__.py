"""torch's layers, with its arguments and state-dict keys, running on the loader's kernels."""

from kernel_loader.nn._layers import LayerNorm, Linear, RMSNorm
from kernel_loader.nn._quantized import QuantizedLinear

__all__ = ["LayerNorm", "Linear", "QuantizedLinear", "RMSNorm"]

# A pickled layer names its class, and must not depend on our private modules.
for _name in __all__:
    globals()[_name].__module__ = __name__
