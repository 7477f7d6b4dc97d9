"""Drop-ins for torch's scaled_dot_product_attention."""

from kernel_loader._sdpa.function import scaled_dot_product_attention
from kernel_loader._sdpa.override import override_sdpa

__all__ = ["override_sdpa", "scaled_dot_product_attention"]
