"""`generate` chooses a patched model's tokens with the op `sample`.

The stock loop stays in charge. It only gets other lists of processors and stopping criteria, and
on a GPU a later check of its end.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from kernel_loader._replay.capture import has_graphs
from kernel_loader._replay.replay import Replay
from kernel_loader._replay.snapshot import REPLAY
from kernel_loader.extensions.core.waiting import is_on_host
from kernel_loader.integrations.transformers.generate.processors import settings_of
from kernel_loader.integrations.transformers.generate.scores import Pending, computed
from kernel_loader.integrations.transformers.generate.stopping import Criteria
from kernel_loader.integrations.transformers.generate.switch import SAMPLES
from kernel_loader.integrations.transformers.probing import require, steps_aside
from kernel_loader.nn._torch_serves import torch_serves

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
        replay, loop, sampler = vars(self).get(REPLAY), stock, None
        is_closed = replay and not replay.any_code and not _runs_other_code(self, kwargs)
        if is_on_host(args[0]):
            kwargs["stopping_criteria"] = Criteria(kwargs["stopping_criteria"])
        elif replay and has_graphs(args[0].device):
            sampler = replay.companion()
            if _has_steps_in_graphs(kwargs) and not _runs_other_code(self, kwargs):
                loop = _queued(stock, self, kwargs)
        if not torch_serves("sample", args[0].new_empty(1, dtype=torch.float32)):
            processors = kwargs["logits_processor"]
            kwargs["logits_processor"] = _Processors(processors, keeps_scores, sampler)
        # If none of the user's code runs in the loop, replay checks the model only once.
        is_undisturbed = is_closed and kwargs.get("streamer") is None
        with replay.undisturbed() if is_undisturbed else contextlib.nullcontext():
            result = loop(self, *args, **kwargs)
        if keeps_scores:
            result.scores = computed(result.scores)
        return result

    setattr(_sample, SAMPLES, True)
    return _sample


def _runs_other_code(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether code of the user's runs between the steps, other than a streamer."""
    parts = (*kwargs["logits_processor"], *kwargs["stopping_criteria"])
    return bool(model._forward_hooks or model._forward_pre_hooks) or any(
        not type(part).__module__.startswith("transformers.")
        or any(map(callable, vars(part).values()))
        for part in parts
    )


def _has_steps_in_graphs(kwargs: dict[str, Any]) -> bool:
    """Any other step takes the host longer than the GPU, so that a wait costs nothing."""
    cache = getattr(kwargs.get("cache"), "self_attention_cache", kwargs.get("cache"))
    return any(getattr(layer, "_supply", None) for layer in getattr(cache, "layers", ()))


def _queued(stock: Callable[..., Any], model: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    with steps_aside("generate waits for a GPU at each token"):
        from kernel_loader.integrations.transformers.generate import queueing

        if queueing.may_take_an_extra_step(model, kwargs):
            return queueing.queueing(stock)
    return stock


def _is_usual(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        len(args) == 1
        and type(args[0]) is Tensor
        and (args[0].is_cpu or args[0].is_cuda)
        and type(kwargs.get("logits_processor")) is LogitsProcessorList
        and type(kwargs.get("stopping_criteria")) is StoppingCriteriaList
        and "generation_config" in kwargs
    )


class _Processors(LogitsProcessorList):  # type: ignore[misc]
    def __init__(
        self, processors: LogitsProcessorList, keeps_scores: bool, replay: Replay | None
    ) -> None:
        super().__init__(processors)
        self._keeps_scores, self._replay = keeps_scores, replay

    def __call__(self, input_ids: Any, scores: Any, *args: Any, **kwargs: Any) -> Any:
        compute = functools.partial(super().__call__, input_ids, scores, *args, **kwargs)
        is_plain = type(scores) is Tensor and scores.dtype is torch.float32 and scores.dim() == 2
        if args or kwargs or not is_plain or not (settings := settings_of(self, input_ids)):
            return compute()
        pending = Pending.of(scores, settings, compute, self._replay)
        if self._keeps_scores:  # now, since the processors may change later
            pending.computed = compute()
        return pending
