"""`generate` chooses a patched model's tokens with the op `sample`.

The stock loop stays in charge. It only gets other lists of processors and stopping criteria.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from kernel_loader._replay.snapshot import REPLAY
from kernel_loader.integrations.transformers.generate.processors import settings_of
from kernel_loader.integrations.transformers.generate.scores import Pending, computed
from kernel_loader.integrations.transformers.generate.stopping import Criteria
from kernel_loader.integrations.transformers.generate.switch import SAMPLES
from kernel_loader.integrations.transformers.probing import require

require("transformers:GenerationMixin._sample")


def install() -> None:
    """Once for the process. It acts on the models that have the attribute `SAMPLES`."""
    if not hasattr(GenerationMixin._sample, SAMPLES):
        GenerationMixin._sample = _wrapped(GenerationMixin._sample)


def _wrapped(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def _sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        if SAMPLES not in vars(self) or is_compiling() or not _is_usual(args, kwargs):
            return stock(self, *args, **kwargs)
        config = kwargs["generation_config"]
        keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
        watching = _watching(self, kwargs)
        kwargs["logits_processor"] = _Processors(kwargs["logits_processor"], keeps_scores)
        kwargs["stopping_criteria"] = Criteria(kwargs["stopping_criteria"])
        with watching:
            result = stock(self, *args, **kwargs)
        if keeps_scores:
            result.scores = computed(result.scores)
        return result

    setattr(_sample, SAMPLES, True)
    return _sample


def _watching(model: Any, kwargs: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Where no code of the user's runs between the steps, replay checks the model only once."""
    replay, parts = (
        vars(model).get(REPLAY),
        (*kwargs["logits_processor"], *kwargs["stopping_criteria"]),
    )
    is_open = any(
        not type(part).__module__.startswith("transformers.")
        or any(map(callable, vars(part).values()))
        for part in parts
    )
    has_hooks = model._forward_hooks or model._forward_pre_hooks
    if (
        replay is None
        or replay.any_code
        or is_open
        or has_hooks
        or kwargs.get("streamer") is not None
    ):
        return contextlib.nullcontext()
    return replay.undisturbed()  # type: ignore[no-any-return]


def _is_usual(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        len(args) == 1
        and type(args[0]) is Tensor
        and args[0].is_cpu
        and type(kwargs.get("logits_processor")) is LogitsProcessorList
        and type(kwargs.get("stopping_criteria")) is StoppingCriteriaList
        and "generation_config" in kwargs
    )


class _Processors(LogitsProcessorList):  # type: ignore[misc]
    def __init__(self, processors: LogitsProcessorList, keeps_scores: bool) -> None:
        super().__init__(processors)
        self._keeps_scores = keeps_scores

    def __call__(self, input_ids: Any, scores: Any, *args: Any, **kwargs: Any) -> Any:
        compute = functools.partial(super().__call__, input_ids, scores, *args, **kwargs)
        is_plain = type(scores) is Tensor and scores.dtype is torch.float32 and scores.dim() == 2
        if args or kwargs or not is_plain or not (settings := settings_of(self, input_ids)):
            return compute()
        pending = Pending.of(scores, settings, compute)
        if self._keeps_scores:  # now, since the processors may change later
            pending.computed = compute()
        return pending
