"""Which models `generate` serves with the op `sample`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from kernel_loader.integrations.transformers.probing import steps_aside
from kernel_loader.nn._torch_serves import torch_serves

SAMPLES = "_kernel_loader_samples"  # an attribute of each such model; pickles hold it


def switch_sampling(model: Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "generate") and "generation_config" in vars(module):
            install_sampling()
            vars(module)[SAMPLES] = True


def restore_sampling(model: Module) -> None:
    for module in model.modules():
        vars(module).pop(SAMPLES, None)


def sampling_rows(model: Module) -> Iterator[tuple[str, str]]:
    """For `describe`."""
    for module in model.modules():
        if SAMPLES in vars(module):
            yield "the choice of tokens", _sampling_status(module)
            return


def _sampling_status(model: Any) -> str:
    if not hasattr(getattr(model, "_sample", None), SAMPLES):
        return "left alone: its loop is not one that we know"
    if (model.generation_config.num_beams or 1) > 1:
        return "left alone: its generation_config asks for beams"
    scores = torch.empty(1, dtype=torch.float32, device=model.device)
    if not (scores.is_cpu or scores.is_cuda) or torch_serves("sample", scores):
        return "left alone: we have no kernel for this device"
    return "sample, with one beam and the usual logits processors"


def install_sampling() -> None:
    """Also for a process that unpickles a patched model."""
    with steps_aside("generate chooses its tokens with transformers' own code"):
        from kernel_loader.integrations.transformers.generate.sampling import install

        install()
    with steps_aside("generate keeps transformers' own cache, so its steps are not replayed"):
        from kernel_loader.integrations.transformers.generate import caching

        caching.install()
