"""The extensions of `flash_attention`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.flash_attention.cpu_backend import FlashAttentionCpu
from kernel_loader.extensions.flash_attention.device_backends import DEVICE_EXTENSIONS
from kernel_loader.extensions.flash_attention.gpu_backends import GPU_EXTENSIONS


class FlashAttentionReference(ReferenceExtension):
    name = "flash_attention_reference"
    op = "flash_attention"


EXTENSIONS = (FlashAttentionCpu, *DEVICE_EXTENSIONS, *GPU_EXTENSIONS, FlashAttentionReference)
