"""`from_gguf`."""

import importlib.util
import os
import warnings

import torch
from transformers import PreTrainedModel

from kernel_loader._patching.patch import patch
from kernel_loader.integrations.transformers.probing import needed_for
from kernel_loader.integrations.transformers.quantized import RULES


def from_gguf(path: str | os.PathLike[str]) -> PreTrainedModel:
    """Load a Llama, Qwen2 or Qwen3 file as a patched model, whose weights stay in their blocks.

    For a split file, `path` is that of any part.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    if not os.path.isfile(path := os.fspath(path)):
        raise FileNotFoundError(f"path is {path!r}, which is not a file")
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("from_gguf needs the gguf package; run: pip install gguf")
    with needed_for("from_gguf"):
        from kernel_loader.integrations.transformers.gguf.model import read_model

    try:
        with torch.device("cpu"), torch.inference_mode(False):
            model, unpacked = read_model(path)
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error
    if unpacked:
        warnings.warn(
            f"{path} has weights in {', '.join(sorted(unpacked))}, for which there is no kernel; "
            "they were unpacked to float32",
            stacklevel=2,
        )
    model.name_or_path = model.config.name_or_path = path
    RULES.mark(model)
    patched: PreTrainedModel = patch(model.eval())
    return patched
