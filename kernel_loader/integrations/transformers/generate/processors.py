"""Reads transformers' logits processors as the arguments of the op `sample`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from kernel_loader.extensions.core.waiting import is_on_host
from kernel_loader.integrations.transformers.probing import require

# The op's own order. A ban commutes with the steps before the filters.
_PENALTY, _TEMPERATURE, _TOP_K, _TOP_P, _MIN_P = range(5)


class Settings:
    """What the processors do at one step. Each method returns whether the op can do it next."""

    def __init__(self, input_ids: Tensor) -> None:
        self.arguments: dict[str, Any] = {}
        self.length = input_ids.shape[-1]
        self._input_ids = input_ids
        self._stage = -1

    @property
    def suit_greedy(self) -> bool:
        """The op's greedy choice skips the later steps, which could settle a tie otherwise."""
        return self._stage <= _PENALTY

    def ban(self, tokens: Tensor, applies: bool = True) -> bool:
        if applies and tokens.numel():
            tokens = tokens if tokens.dim() == 1 else tokens.flatten()
            before = self.arguments.get("banned")
            self.arguments["banned"] = tokens if before is None else torch.cat([before, tokens])
        return self._stage < _TOP_K or not applies

    def penalize(self, penalty: float, ignored: int | Tensor | None) -> bool:
        history = self._input_ids
        if isinstance(ignored, int):
            history = history[:, ignored:]
        elif ignored is not None:
            if ignored.device != history.device or ignored.shape != history.shape[:1]:
                return False
            if not is_on_host(ignored) or any(ignored.tolist()):
                places = torch.arange(self.length, device=history.device)
                history = history.masked_fill(places < ignored[:, None], -1)
        self.arguments["history"] = history
        return self.set(_PENALTY, "repetition_penalty", penalty)

    def filter(self, stage: int, name: str, processor: Any) -> bool:
        least = processor.min_tokens_to_keep
        return (
            processor.filter_value == -math.inf
            and self.arguments.setdefault("min_tokens_to_keep", least) == least
            and self.set(stage, name, getattr(processor, name))
        )

    def set(self, stage: int, name: str, value: Any) -> bool:
        is_in_order, self._stage = stage > self._stage, stage
        self.arguments[name] = value
        return is_in_order


_FILTER = "filter_value min_tokens_to_keep"
# For each class: all its attributes, since one more may mean that it does more; and what it does.
_READERS: dict[str, tuple[str, Callable[[Settings, Any], bool]]] = {
    "RepetitionPenaltyLogitsProcessor": (
        "penalty prompt_ignore_length logits_indices cu_seq_lens_q",
        lambda s, p: s.penalize(p.penalty, p.prompt_ignore_length),
    ),
    "MinLengthLogitsProcessor": (
        "min_length eos_token_id",
        lambda s, p: s.ban(p.eos_token_id, s.length < p.min_length),
    ),
    "MinNewTokensLengthLogitsProcessor": (
        "prompt_length_to_skip min_new_tokens eos_token_id",
        lambda s, p: s.ban(p.eos_token_id, s.length - p.prompt_length_to_skip < p.min_new_tokens),
    ),
    "SuppressTokensLogitsProcessor": ("suppress_tokens", lambda s, p: s.ban(p.suppress_tokens)),
    "SuppressTokensAtBeginLogitsProcessor": (
        "begin_suppress_tokens begin_index",
        lambda s, p: s.ban(p.begin_suppress_tokens, s.length == p.begin_index),
    ),
    # These two act at one step, which is left to them.
    "ForcedBOSTokenLogitsProcessor": ("bos_token_id", lambda s, p: s.length != 1),
    "ForcedEOSTokenLogitsProcessor": (
        "max_length eos_token_id",
        lambda s, p: s.length != p.max_length - 1,
    ),
    "TemperatureLogitsWarper": (
        "temperature",
        lambda s, p: s.set(_TEMPERATURE, "temperature", p.temperature),
    ),
    "TopKLogitsWarper": (f"top_k {_FILTER}", lambda s, p: s.filter(_TOP_K, "top_k", p)),
    "TopPLogitsWarper": (f"top_p {_FILTER}", lambda s, p: s.filter(_TOP_P, "top_p", p)),
    "MinPLogitsWarper": (f"min_p {_FILTER}", lambda s, p: s.filter(_MIN_P, "min_p", p)),
}
require(*(f"{stock.__name__}:{name}" for name in _READERS))
_KNOWN = {getattr(stock, name): ({*held.split()}, read) for name, (held, read) in _READERS.items()}


def settings_of(processors: Iterable[Any], input_ids: Tensor) -> Settings | None:
    """None unless the op does all that they do. A caller may change them between steps."""
    settings = Settings(input_ids)
    for processor in processors:
        known = _KNOWN.get(type(processor))
        if not (known and vars(processor).keys() == known[0] and known[1](settings, processor)):
            return None
    return settings
