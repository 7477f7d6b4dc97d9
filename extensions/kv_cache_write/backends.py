"""The extensions of `kv_cache_write`."""

from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.cpu_extension import CpuExtension


class KvCacheWriteCpu(CpuExtension):
    name = "kv_cache_write_cpu"
    op = "kv_cache_write"
    features = ()


class KvCacheWriteReference(ReferenceExtension):
    name = "kv_cache_write_reference"
    op = "kv_cache_write"


EXTENSIONS = (KvCacheWriteCpu, KvCacheWriteReference)
