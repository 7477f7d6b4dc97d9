"""The extensions of `paged_attention`."""

from collections.abc import Sequence

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpp_extension import StrPath
from kernel_loader.extensions.cpu_extension import CpuExtension
from kernel_loader.extensions.flash_attention.cpu_backend import FORWARD_SOURCES, HEAD_DIMS


class PagedAttentionCpu(CpuExtension):
    name = "paged_attention_cpu"
    op = "paged_attention"
    head_dims = HEAD_DIMS
    features = ("window", "softcap", "alibi", "sinks", "gqa")

    def sources_files(self) -> Sequence[StrPath]:
        return FORWARD_SOURCES


class PagedAttentionReference(ReferenceExtension):
    name = "paged_attention_reference"
    op = "paged_attention"


EXTENSIONS = (PagedAttentionCpu, PagedAttentionReference)
