"""Scores that are not computed if the loop of `generate` only chooses a token from them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernel_loader._dispatch.ops import kernel
from kernel_loader._replay.buckets import padded
from kernel_loader._replay.replay import Replay
from kernel_loader.extensions.core.torch_private import tree_map_only
from kernel_loader.integrations.transformers.generate.processors import Settings

_ALONG_ROWS = {"dim": -1}
_SOFTMAX_OF_ROWS = {"dim": -1, "_stacklevel": 3, "dtype": None}
_ONE_SAMPLE = {"num_samples": 1}
_LEAST_HISTORY = 1024
_NO_MODEL = torch.nn.Module()


class Pending(Tensor):
    """A step's scores, or their softmax.

    `argmax` of the first and `multinomial` of the second run the op `sample` on the logits. Any
    other use gets what the stock code computes.
    """

    _logits: Tensor
    _settings: Settings | None  # None once other code has had the values, which it may change
    _compute: Callable[[], Tensor]
    _replay: Replay | None  # which runs the op as a graph
    _is_softmax: bool

    @staticmethod
    def of(
        logits: Tensor,
        settings: Settings,
        compute: Callable[[], Tensor],
        replay: Replay | None = None,
        is_softmax: bool = False,
    ) -> "Pending":
        pending = logits.as_subclass(Pending)
        vars(pending).update(_logits=logits, _settings=settings, _compute=compute)
        vars(pending).update(_replay=replay, _is_softmax=is_softmax)
        return pending

    @functools.cached_property
    def computed(self) -> Tensor:
        return self._compute()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 1 and type(args[0]) is Pending:
            result = args[0]._shortcut(func, kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(Pending, Pending._hand_over, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _hand_over(self) -> Tensor:
        self._settings = None
        return self.computed

    def _shortcut(self, func: Any, keywords: Any) -> Tensor | None:
        logits, settings, replay = self._logits, self._settings, self._replay
        if settings is None:
            return None
        if self._is_softmax:
            if func is torch.multinomial and keywords == _ONE_SAMPLE:
                uniform = torch.rand(logits.shape[0], dtype=torch.float64, device=logits.device)
                tokens = _sample(logits, uniform, settings, replay)
                return None if tokens is None else tokens.unsqueeze(1)
        elif func is functional.softmax and keywords == _SOFTMAX_OF_ROWS:
            return Pending.of(logits, settings, lambda: self.computed.softmax(-1), replay, True)
        elif func is torch.argmax and keywords == _ALONG_ROWS and settings.suit_greedy:
            return _sample(logits, None, settings, replay)
        return None


def computed(scores: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([each.computed if type(each) is Pending else each for each in scores])


def _sample(
    logits: Tensor, uniform: Tensor | None, settings: Settings, replay: Replay | None
) -> Tensor | None:
    given = settings.arguments
    try:
        if replay is None:
            return _run(_NO_MODEL, logits, uniform, **given)
        if (history := given.get("history")) is not None:
            width = max(1 << history.shape[1].bit_length(), _LEAST_HISTORY)
            given = given | {"history": padded(history, history.shape[0], width, -1)}
        tokens: Tensor = replay.call(_NO_MODEL, _run, (logits, uniform), given)
        return tokens
    except (TypeError, ValueError):  # the stock code accepts it, or raises what callers expect
        return None


def _run(_: torch.nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    tokens: Tensor = kernel("sample")(*args, **kwargs)
    return tokens
