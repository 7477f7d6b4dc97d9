"""What transformers needs to quantize a float checkpoint as it loads it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from transformers.core_model_loading import ConversionOps

from kernel_loader._patching.quantizing.on_load import LoadingFloats
from kernel_loader.integrations.transformers.quantized.reading import Checkpoint


class Encode(ConversionOps):  # type: ignore[misc]
    def __init__(self, loading: LoadingFloats) -> None:
        self._loading = loading

    def convert(self, input_dict: dict[str, Any], *args: Any, **others: Any) -> dict[str, Any]:
        return {
            key: self._loading.converted(key, value[0] if isinstance(value, list) else value)
            for key, value in input_dict.items()
        }


class Source:
    """A float checkpoint, and the model that it is being loaded into."""

    def __init__(self, model: Any, files: Iterable[Any], config: Any) -> None:
        self._model, self._config = model, config
        self._checkpoint = Checkpoint(files, model.base_model_prefix)

    def loading(self) -> LoadingFloats:
        with _tied(self._model):
            config = self._config
            return LoadingFloats(self._model, config.format, config.skip, self._checkpoint.read)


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
