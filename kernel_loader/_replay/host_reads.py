"""The ways in which a tensor's values reach Python unseen by torch's dispatcher."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernel_loader.extensions.core.arguments import tensors_in

_OF_MEMORY = ("tolist", "numpy", "data_ptr", "untyped_storage", "storage", "apply_", "map_")
_PROTOCOLS = ("__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__")
_WHOLE = {getattr(Tensor, name) for name in (*_OF_MEMORY, *_PROTOCOLS)}
_OF_ONE = ("item", "equal", "__bool__", "__int__", "__index__", "__float__", "__complex__")
_SCALAR = {torch.equal, *(getattr(Tensor, name) for name in _OF_ONE)}
# These read the tensors in a list one by one.
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_SPLITS = {torch.tensor_split, Tensor.tensor_split}
_WATCHED = _WHOLE | _SCALAR | _FROM_LISTS | _INDEXING | _SPLITS


class _Recorder(Protocol):
    def count(self) -> int: ...
    def refuse(self, reason: str) -> None: ...
    def note_read(self, function: Any, args: Any, kwargs: Any, value: Any) -> None: ...


class HostReads(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _WATCHED:
            return func(*args, **kwargs)
        if _reads_many(func, (*args, *kwargs.values())):
            self._recorder.refuse(f"it reads a tensor's values with {func.__name__}")
        steps = self._recorder.count()
        result = func(*args, **kwargs)
        if func in _SCALAR and self._recorder.count() == steps:
            self._recorder.note_read(func, args, kwargs, result)
        return result


def _reads_many(func: Any, given: tuple[Any, ...]) -> bool:
    if func in _FROM_LISTS:
        return any(tensors_in(each) for each in given if not isinstance(each, Tensor))
    if func in _INDEXING:
        parts = given[1] if type(given[1]) is tuple else given[1:2]
        return any(tensors_in(part) for part in parts if not isinstance(part, Tensor))
    return bool(tensors_in(given[1:])) if func in _SPLITS else func in _WHOLE
