"""On a GPU, `generate` queues the next step before it learns whether the last one was the end.

transformers does that for a compiled model, and takes back the step that was one too many.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import utils

from kernel_loader._patching.scope import with_globals
from kernel_loader.integrations.transformers.probing import require

_CHECK = "DeferredStopCheck"
require(f"{utils.__name__}:{_CHECK}.is_supported")


class _LateCheck(utils.DeferredStopCheck):  # type: ignore[misc]
    @staticmethod
    def is_supported(device: torch.device, *args: Any, **kwargs: Any) -> Any:
        if "is_compiled" in kwargs:
            device, kwargs = torch.device("cuda"), kwargs | {"is_compiled": True}
        return utils.DeferredStopCheck.is_supported(device, *args, **kwargs)


def queueing(loop: Any) -> Callable[..., Any]:
    """That loop with the late check, unless someone else has wrapped it."""
    is_stock = getattr(loop, "__globals__", None) is vars(utils)
    return with_globals(loop, vars(utils) | {_CHECK: _LateCheck}) if is_stock else loop


def may_take_an_extra_step(model: Any, kwargs: dict[str, Any]) -> bool:
    """Not at a position that the model lacks, and not with another process waiting for it."""
    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    longest = kwargs["stopping_criteria"].max_length
    is_within = longest is not None and longest <= (positions or longest)
    return is_within and not kwargs.get("synced_gpus")
