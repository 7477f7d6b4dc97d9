"""What transformers needs to quantize a float checkpoint as it loads it."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import modeling_utils
from transformers.core_model_loading import ConversionOps

from kernel_loader._patching.quantizing.on_load import LoadingFloats

_readers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # by file


class Encode(ConversionOps):  # type: ignore[misc]
    def __init__(self, loading: LoadingFloats) -> None:
        self._loading = loading

    def convert(self, input_dict: dict[str, Any], *args: Any, **others: Any) -> dict[str, Any]:
        return {
            key: self._loading.converted(key, value[0] if isinstance(value, list) else value)
            for key, value in input_dict.items()
        }


def loading_floats(model: Any, recipe: str, skip: str | Iterable[str]) -> LoadingFloats:
    with _tied(model):
        return LoadingFloats(model, recipe, skip)


@contextlib.contextmanager
def _tied(model: Any) -> Iterator[None]:
    """transformers ties weights only after it has loaded them."""
    before = []
    try:
        for target, source in model.all_tied_weights_keys.items():
            above, _, name = target.rpartition(".")
            parameters = model.get_submodule(above)._parameters
            if name in parameters:
                before.append((parameters, name, parameters[name]))
                parameters[name] = model.get_parameter(source)
        yield
    finally:
        for parameters, name, own in reversed(before):
            parameters[name] = own


def read_without_mapping(files: Iterable[Any], reader: object) -> None:
    """For as long as `reader` lives. Each page of a mapped file would stay resident to the end."""
    _wrap_safe_open()
    _readers.update(dict.fromkeys(map(str, files), reader))


@functools.cache
def _wrap_safe_open() -> None:
    if (stock := getattr(modeling_utils, "safe_open", None)) is None:
        return

    def safe_open(*args: Any, **keywords: Any) -> Any:
        if args and keywords.get("backend") == "mmap" and str(args[0]) in _readers:
            keywords["backend"] = "pread"
        return stock(*args, **keywords)

    vars(modeling_utils)["safe_open"] = safe_open
