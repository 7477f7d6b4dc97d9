"""`rms_norm` in plain torch."""

from kernel_loader.extensions.norms.plain import rms_norm

__all__ = ["rms_norm"]
