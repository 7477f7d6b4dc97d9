"""Cache writes on the CPU."""

from torch import Tensor

from kernel_loader.extensions.native import NativeLibrary
from kernel_loader.extensions.torch_op import define_op

LIBRARY = NativeLibrary()
_kernel = LIBRARY.function("kv_cache_write", 5)


def _run(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    # A source that is a view of a cache must be read before any slot is written.
    caches = (k_cache.untyped_storage().data_ptr(), v_cache.untyped_storage().data_ptr())
    k, v = (x.clone() if x.untyped_storage().data_ptr() in caches else x for x in (k, v))
    _kernel((k, v, k_cache, v_cache, slots))


kv_cache_write = define_op(
    "kv_cache_write(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, "
    "Tensor slots) -> ()",
    _run,
    lambda *args: None,
)
