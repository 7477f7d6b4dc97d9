"""`from_gguf`.

Layers that only draft tokens are left out. DeepSeek's `kv_b_proj` becomes floats. A matrix that
joins two formats, or whose heads must change places within a block, is rounded again to q8_0.
"""

import importlib.util
import os
import warnings

import torch
from transformers import PreTrainedModel

from kernel_loader._patching.patch import patch
from kernel_loader.integrations.transformers.probing import needed_for
from kernel_loader.integrations.transformers.quantized import RULES


def from_gguf(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
) -> PreTrainedModel:
    """Load a GGUF file as a patched model on `device`, whose weights stay in their blocks.

    For a split file, `path` is that of any part. With no `dtype`, a file with blocks computes in
    float32 on a CPU and in bfloat16 elsewhere.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {type(path).__name__}")
    if not os.path.isfile(path := os.fspath(path)):
        raise FileNotFoundError(f"path is {path!r}, which is not a file")
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"dtype is {dtype!r}; it must be torch's float32, bfloat16 or float16")
    device = _usable(device)
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("from_gguf needs the gguf package; run: pip install gguf")
    with needed_for("from_gguf"):
        from kernel_loader.integrations.transformers.gguf.model import read_model

    try:
        with torch.device("cpu"), torch.inference_mode(False):
            model, unpacked = read_model(path, device, dtype)
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error
    if unpacked:
        warnings.warn(
            f"{path} has weights in {', '.join(sorted(unpacked))}, for which there is no kernel; "
            f"they were unpacked to {str(model.config.dtype).removeprefix('torch.')}",
            stacklevel=2,
        )
    model.name_or_path = model.config.name_or_path = path
    RULES.mark(model)
    patched: PreTrainedModel = patch(model.eval())
    return patched


def _usable(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # by the kind of build
        raise ValueError(f"device is {device!r}, which cannot be used: {error}") from None
