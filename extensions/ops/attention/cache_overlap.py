"""An input of `kv_cache_write` that lies in a cache must be read before any slot is written."""

from torch import Tensor


def apart_from(k_cache: Tensor, v_cache: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The inputs, with a copy in place of each that may share memory with a cache."""
    written = (_addresses(k_cache), _addresses(v_cache))
    return [_apart(x, written) for x in inputs]


def _addresses(x: Tensor) -> tuple[int, int]:
    """Where its storage begins and ends. Storages from NumPy, DLPack or a buffer may overlap."""
    storage = x.untyped_storage()
    begin = storage.data_ptr()
    return begin, begin + storage.nbytes()


def _apart(x: Tensor, written: tuple[tuple[int, int], ...]) -> Tensor:
    begin, end = _addresses(x)
    for other_begin, other_end in written:
        if begin < other_end and other_begin < end:
            return x.clone()
    return x
