"""An encoder's pass or a prompt on a GPU, padded so that lengths and batch sizes share graphs.

Any other call is a decoding step, or else is replayed for exactly its shapes.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils import ModelOutput

from kernel_loader._replay.arguments import Pass
from kernel_loader._replay.buckets import padded, sizes_for
from kernel_loader._replay.graphs import require_graphs
from kernel_loader._replay.replay import Forward
from kernel_loader._replay.tape import NotReplayableError
from kernel_loader.extensions.core.torch_private import tree_map_only
from kernel_loader.extensions.core.waiting import is_host, is_on_host
from kernel_loader.integrations.transformers.attention.keywords import is_collecting
from kernel_loader.integrations.transformers.attention.slots import with_padding_behind
from kernel_loader.integrations.transformers.configs import ATTENTION, NAME
from kernel_loader.integrations.transformers.generate import steps
from kernel_loader.integrations.transformers.generate.cache import GrowingLayer, GrowingWindowLayer
from kernel_loader.integrations.transformers.model_class import stock_class
from kernel_loader.integrations.transformers.padding import encoders

_CACHE, _KEEP, _ROUTING = "cache", "logits_to_keep", "output_router_logits"
_BY_TOKEN = {"input_ids", "attention_mask", "position_ids", "token_type_ids"}
_SETTINGS = {"return_dict", "use_cache", "output_hidden_states", _CACHE, _KEEP}
_ENCODERS = ("Model", "ForMaskedLM", "ForQuestionAnswering", "Classification")
_DECODERS = ("ForCausalLM", "LMHeadModel")
_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer, GrowingLayer, GrowingWindowLayer}
_OF_TOKENS = {"last_hidden_state", "hidden_states", "start_logits", "end_logits"}


def adapt(model: Any, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Pass:
    ids, cache = args[0] if args else kwargs.get("input_ids"), kwargs.get(_CACHE)
    is_empty = cache is None or (type(cache) is DynamicCache and _is_new(cache))
    if is_empty and type(ids) is Tensor and not is_on_host(ids) and not is_collecting():
        given = dict(zip(_parameters(model.__class__), args, strict=False), **kwargs)
        given = {name: value for name, value in given.items() if value is not None}
        if _is_only_tokens(given) and getattr(model.config, ATTENTION, None) == NAME:
            require_graphs(ids.device)
            call = functools.partial(forward, model, *args, **kwargs)
            if _is_encoder(model) and cache is None:
                return _Encoding(model, forward, call, given)
            if _is_decoder(model) and (prompt := _Prompt.of(model, forward, call, given)):
                return prompt
    is_routed = kwargs.get(_ROUTING) or vars(model.config).get(_ROUTING)
    if is_routed and not is_host(model.device):
        raise NotReplayableError("it returns a loss of its routers, which counts every row")
    return steps.adapt(model, forward, args, kwargs)


class _Padded(Pass):
    _spare_positions = 0

    def __init__(self, model: Any, forward: Forward, call: Forward, given: dict[str, Any]) -> None:
        self._batch, self._length = given["input_ids"].shape
        self._rows, self._width = sizes_for(self._batch, self._length)
        positions = getattr(model.config, "max_position_embeddings", None) or 0
        if self._width + self._spare_positions > positions:  # which would end the process
            self._width = self._length
        self._model, self._forward = model, forward
        self._given = self._filled(dict(given))
        super().__init__(call, self._given)

    def has_same_arguments(self) -> bool:
        return True  # a rehearsal gets copies

    def trimmed(self, recorded: Any) -> Any:
        for name, value in [*recorded.items()]:
            recorded[name] = tree_map_only(Tensor, functools.partial(self._real, name), value)
        return recorded

    def _filled(self, given: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _pad(self, given: dict[str, Any], **values: int) -> dict[str, Any]:
        for name in sorted(_BY_TOKEN & given.keys()):
            rows = self._rows if len(given[name]) == self._batch else 1
            given[name] = padded(given[name], rows, self._width, values.get(name, 0))
        return given

    def _real(self, name: str, tensor: Tensor) -> Tensor:
        is_by_token = name in _OF_TOKENS or (name == "logits" and tensor.dim() == 3)
        tensor = tensor[: self._batch]
        return (tensor[:, : self._length] if is_by_token else tensor).contiguous()

    def _output(self, **more: Any) -> Any:
        output = self._forward(self._model, **self._given | more)
        known = {*_OF_TOKENS, "logits", "pooler_output", *more}
        if not isinstance(output, ModelOutput) or not known.issuperset(output):
            raise NotReplayableError("it returns something whose padding we cannot tell")
        return output


class _Encoding(_Padded):
    def rehearse(self) -> Any:
        if reason := encoders.obstacle(self._model):
            raise NotReplayableError(reason)
        return self._output()

    def _filled(self, given: dict[str, Any]) -> dict[str, Any]:
        if self._width != self._length and "attention_mask" not in given:
            given["attention_mask"] = torch.ones_like(given["input_ids"])
        return self._pad(given, input_ids=self._model.config.pad_token_id or 0)


class _Prompt(_Padded):
    """It is recorded on a cache of its own, whose tokens then go into the real one."""

    _cache: Any
    _spare_positions = 4  # some models count from above 0, and would count our padding

    @classmethod
    def of(cls, model: Any, forward: Forward, call: Forward, given: dict[str, Any]) -> Pass | None:
        cache, length = given.pop(_CACHE, None), given["input_ids"].shape[1]
        uses_cache = given.pop("use_cache", getattr(model.config, "use_cache", None))
        # With no cache, position ids may tell documents apart.
        if not uses_cache and (cache is not None or "position_ids" in given):
            return None
        if type(given.get(_KEEP, 0)) is not int or given.get(_KEEP, 0) < 0:
            return None
        cache = DynamicCache(config=model.config) if cache is None else cache
        if not cache.layers or not _LAYERS.issuperset(map(type, cache.layers)):
            return None
        if any(length >= vars(layer).get("sliding_window", 2 * length) for layer in cache.layers):
            return None  # the trial could not compare the tokens that it drops
        prompt = cls(model, forward, call, given)
        prompt._cache = cache if uses_cache else None
        # Only a trial that had padding shows that it does no harm.
        prompt.key = prompt.key, bool(uses_cache), prompt._width > length
        return prompt

    def rehearse(self) -> Any:
        with with_padding_behind():
            output = self._output(use_cache=True, **{_CACHE: (cache := DynamicCache())})
        if output.logits.shape[1] != len(self._given.get(_KEEP, range(self._width))):
            raise NotReplayableError(f"it does not take {_KEEP} as a tensor")
        return _with_cache(output, None if self._cache is None else _tokens_of(cache))

    def as_recorded(self, result: Any) -> Any:
        cache = result.get(_CACHE)
        return _with_cache(result, _tokens_of(cache) if type(cache) is DynamicCache else cache)

    def finish(self, recorded: Any) -> Any:
        if self._cache is not None:
            for place, (keys, values) in enumerate(recorded[_CACHE]):
                self._cache.update(keys, values, place)
            recorded[_CACHE] = self._cache
        return recorded

    def _filled(self, given: dict[str, Any]) -> dict[str, Any]:
        if kept := min(given.pop(_KEEP, 0), self._length):
            device = given["input_ids"].device
            given[_KEEP] = torch.arange(self._length - kept, self._length, device=device)
        return self._pad(given, attention_mask=1)

    def _real(self, name: str, tensor: Tensor) -> Tensor:
        if name == _CACHE:
            return tensor[: self._batch, :, : self._length]
        return super()._real(name, tensor)


def _is_new(cache: Any) -> bool:
    """Whether it is one that `generate` has just made."""
    first = cache.layers[0] if cache.layers else None
    return isinstance(first, GrowingLayer) and not first.is_initialized


def _is_only_tokens(given: dict[str, Any]) -> bool:
    ids = given.get("input_ids")
    if ids is None or ids.dim() != 2 or not ids.numel() or given.get("return_dict") is False:
        return False
    return all(
        type(value) is Tensor and value.shape in (ids.shape, (1, ids.shape[1]))
        if name in _BY_TOKEN
        else name in _SETTINGS or value is False
        for name, value in given.items()
    )


def _is_encoder(model: Any) -> bool:
    is_known = type(model).__name__.endswith(_ENCODERS) and not vars(model.config).get("is_decoder")
    return is_known and encoders.is_bare_encoder(model.base_model)


def _is_decoder(model: Any) -> bool:
    kind = stock_class(model)
    if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith(_DECODERS)):
        return False
    has_cache = _CACHE in _parameters(model.__class__) and model._can_compile_fullgraph
    return has_cache and not steps.mixes_rows(model.config.__class__)


def _tokens_of(cache: Any) -> list[tuple[Tensor, Tensor]]:
    return [(layer.keys, layer.values) for layer in cache.layers]


def _with_cache(output: Any, cache: Any) -> Any:
    return type(output)(**{**output, _CACHE: cache})


@functools.lru_cache(maxsize=64)
def _parameters(kind: Any) -> list[str]:
    return [*inspect.signature(kind.forward).parameters][1:]
