"""The extensions of `flash_attention` for NVIDIA and AMD GPUs."""

from kernel_loader.extensions.base_extension import _Extension

GPU_EXTENSIONS: tuple[type[_Extension], ...] = ()
