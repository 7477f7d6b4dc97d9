"""The signature and checks of `kv_cache_write`. Backends check the values of the slots."""

from torch import Tensor

from kernel_loader.extensions.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_dtype,
    check_tensors,
    dtype_name,
    size_class,
)
from kernel_loader.extensions.autocast import autocast_dtype
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Bound, Contract
from kernel_loader.extensions.paged_attention.contract import check_caches

_TENSOR_NAMES = ("k", "v", "k_cache", "v_cache", "slots")


def bind(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Bound:
    device, index, features = check_tensors(_TENSOR_NAMES, k, v, k_cache, v_cache, slots)
    check_caches(k_cache, v_cache)
    check_dtype("slots", slots, INDEX_DTYPES)
    if slots.dim() != 1:
        raise ValueError(f"slots has shape {tuple(slots.shape)}, needs (tokens,)")
    casts = autocast_dtype(device) is not None
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check_dtype(name, new, FLOAT_DTYPES if casts else (cache.dtype,))
        if new.shape != (slots.shape[0], *cache.shape[2:]):
            raise ValueError(
                f"{name} has shape {tuple(new.shape)}, but slots and {name}_cache need "
                f"(tokens, Hkv, D) = {(slots.shape[0], *cache.shape[2:])}"
            )
        if 0 in cache.stride() and _is_expanded(cache):
            raise ValueError(f"{name}_cache is an expanded view, so its slots share memory")
    if casts:
        k, v = k.to(k_cache.dtype), v.to(v_cache.dtype)
    call = Call(device, index, dtype_name(k), tuple(features), size=size_class(k.numel()))
    return call, (k, v, k_cache, v_cache, slots), {}


def _is_expanded(cache: Tensor) -> bool:
    return any(step == 0 and n > 1 for n, step in zip(cache.shape, cache.stride(), strict=True))


CONTRACT = Contract("kv_cache_write", bind)
