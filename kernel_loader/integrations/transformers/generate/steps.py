"""A decoding step on a growing cache, as a pass whose lengths are inputs."""

import copy
import functools
import inspect
import operator
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    EncoderDecoderCache,
    LinearAttentionLayer,
)
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from kernel_loader._replay.arguments import Pass, key_of
from kernel_loader._replay.buckets import padded
from kernel_loader._replay.graphs import require_graphs
from kernel_loader._replay.replay import Forward, plain_pass
from kernel_loader._replay.snapshot import REPLAY
from kernel_loader._replay.tape import NotReplayableError
from kernel_loader.extensions.core.torch_private import tree_map_only
from kernel_loader.extensions.core.waiting import is_on_host
from kernel_loader.integrations.transformers.attention.keywords import is_collecting
from kernel_loader.integrations.transformers.attention.slots import Places, Slots
from kernel_loader.integrations.transformers.attention.stepping import MEANING, Tokens, standing_for
from kernel_loader.integrations.transformers.generate.cache import GrowingHybridLayer, GrowingLayer
from kernel_loader.integrations.transformers.generate.states import States

MOST_TOKENS = 32  # in a step; for more, Python's share is small
_CACHE_NAMES = ("cache", "past_key_values")
_CACHE, _ENCODED = "the cache", "the encoder's states"  # in a tape's result
_RECURRENT = {LinearAttentionLayer, GrowingHybridLayer}
_state_of = operator.attrgetter("_start", "_end", "_written", "_capacity", "__class__")
_rooms_of, _assigned = operator.attrgetter("_rooms"), operator.attrgetter("_given")


def adapt(model: Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Pass:
    if is_collecting():
        raise NotReplayableError("a model around it collects its layers' outputs")
    for name in _CACHE_NAMES:
        if kwargs.get(name) is not None:
            named = dict(zip(_parameters(type(model).forward), args, strict=False), **kwargs)
            return _Step(model, functools.partial(forward, model), named, name)
    return plain_pass(model, forward, args, kwargs)


class _Group(NamedTuple):
    """Layers that see the same tokens."""

    capacity: int  # the tokens in a row of what the step is given
    added: int  # tokens, by this step
    is_padded: bool
    window: int | None = None  # of sliding layers on a GPU, whose step is given the whole rooms


class _Step(Pass):
    def __init__(self, model: Any, forward: Forward, given: dict[str, Any], name: str) -> None:
        self.call, self._forward = functools.partial(forward, **given), forward
        self._name, self._cache = name, given[name]
        self._others = others = {key: value for key, value in given.items() if key != name}
        own, crossed, recurrent = _layers_of(model, self._cache)
        side = "decoder_" * (crossed is not None and "encoder_outputs" in given)
        ids: Any = others.get(f"{side}input_ids")
        batch, self._count = _new_tokens(ids)
        self._own, self._batch, self._device = own, batch, ids.device
        self._on_host, self._rows = is_on_host(ids), batch
        if not self._on_host:
            require_graphs(ids.device)
        self._masks = (f"{side}attention_mask", "attention_mask")[: 1 + bool(side)]
        if crossed is not None and not side:
            raise NotReplayableError("its encoder's outputs are not given as encoder_outputs")
        self._encoded = _encoded(others.pop("encoder_outputs")) if side else None
        self.tensors = []
        self._groups: list[_Group] = []
        self._places: list[int] = []  # of each layer's group
        self._numbers: list[Tensor] = []
        shelf = None if self._on_host else vars(model)[REPLAY].shelf
        self._recurrent = states = States(recurrent, self._count, shelf) if recurrent else None
        self._add_layers(own, self._count, others.pop(self._masks[0], None))
        if crossed:
            self._add_layers(crossed, 0, others.pop(self._masks[1], None))
        self.once = states.tensors if states else ()
        self.tensors += self.once
        self.states = len(self.tensors)
        self.tensors += [*self._numbers, states.length] if states else self._numbers
        if not self._on_host:
            self._pad_rows(model)
        encoded = None if self._encoded is None else (self._encoded.shape[2], self._encoded.dtype)
        others_key = key_of(others, given_tensors := list[Tensor]())
        self.tensors += given_tensors
        self.key = (
            name,
            encoded,
            (*self._groups,),
            (*self._places,),
            states and states.key,
            others_key,
        )

    def has_same_arguments(self) -> bool:
        return True  # a rehearsal gets stand-ins

    def rehearse(self) -> Any:
        cache, given = self._stand_in_cache(), dict(self._others)
        given[self._name] = cache
        groups = [self._groups[place] for place in self._places] or [_Group(0, 1, False)]
        for name, group in zip(self._masks, (groups[0], groups[-1]), strict=False):
            if group.added or group.is_padded:  # given none, some models make one from the length
                width = 1 if group.added else group.capacity  # an encoder's tells its keys
                given[name] = standing_for(None, (self._rows, width), torch.bool, self._device)
        encoded = self._encoded
        if encoded is not None:
            shape = self._rows, self._groups[-1].capacity, encoded.shape[2]
            encoded = standing_for(None, shape, encoded.dtype, self._device)
            given["encoder_outputs"] = BaseModelOutput(encoded)
        result = self._forward(**given)
        if self._recurrent:
            self._recurrent.confirm()
        return _described(result, cache, encoded)

    def trimmed(self, recorded: Any) -> Any:
        if self._rows == self._batch:
            return recorded
        return tree_map_only(Tensor, self._real_rows, recorded)

    def _real_rows(self, tensor: Tensor) -> Tensor:
        return tensor[: self._batch] if tensor.shape[:1] == (self._rows,) else tensor

    def _pad_rows(self, model: Any) -> None:
        if self._rows != self._batch and mixes_rows(model.config.__class__):
            raise NotReplayableError("its experts have a capacity, which padding would use up")
        for name, value in self._others.items():
            if type(value) is Tensor and value.shape[-2:] == (self._batch, self._count):
                self._others[name] = padded(value, self._rows, self._count)

    def as_recorded(self, result: Any) -> Any:
        return _described(result, self._cache, self._encoded)

    def finish(self, recorded: Any) -> Any:
        for layer in self._own:
            if type(layer) is GrowingLayer:  # the usual kind, with no call for each
                layer._end += self._count
            else:
                layer.advance(self._count)
        if self._recurrent:
            self._recurrent.advance()
        (kind_name, fields), real = recorded, {_CACHE: self._cache, _ENCODED: self._encoded}
        fields = {name: real[v] if type(v) is str else v for name, v in fields.items()}
        # Its constructor would check the fields again, and take as long as all else here.
        kind: Any = _OUTPUT_CLASSES[kind_name]
        vars(output := kind.__new__(kind)).update(
            dict.fromkeys(kind.__dataclass_fields__), **fields
        )
        for name, value in fields.items():
            OrderedDict.__setitem__(output, name, value)
        return output

    def _add_layers(self, layers: Sequence[Any], count: int, mask: Any) -> None:
        if mask is not None and (type(mask) is not Tensor or mask.dim() != 2):
            raise NotReplayableError("its attention mask is not a padding mask")
        if not any(map(_assigned, layers)) and len(states := {*map(_state_of, layers)}) == 1:
            ((start, end, written, capacity, kind),) = states
            if not kind.is_sliding and start == 0 and written <= end <= capacity - count:
                self._places += [len(self._groups)] * len(layers)
                self._add_group(layers[0], count, mask)
                self.tensors += chain.from_iterable(map(_rooms_of, layers))
                return
        groups: dict[tuple[Any, ...], int] = {}
        for layer in layers:
            if not layer.make_room(count):
                raise NotReplayableError("it is the first step, or memory is short")
            first, capacity = layer.first_visible(), layer._capacity
            seen: tuple[Any, ...] = capacity, layer._end - first, layer.get_seq_length()
            if not self._on_host:
                seen = *seen, first, getattr(layer, "sliding_window", None)
            if groups.setdefault(seen, len(self._groups)) == len(self._groups):
                self._add_group(layer, count, mask)
            self._places.append(groups[seen])
            is_whole = layer._rooms[0].shape[1] == capacity or not self._on_host
            self.tensors += [r if is_whole else r.narrow(1, first, capacity) for r in layer._rooms]

    def _add_group(self, layer: Any, count: int, mask: Any) -> None:
        room, end = layer._rooms[0], layer._end
        first, length = layer.first_visible(), layer.get_seq_length()
        if layer._batch != self._batch or room.device != self._device:
            raise NotReplayableError("its cache has other rows than its tokens, or another device")
        if mask is not None and mask.shape != (self._batch, length + count):
            raise NotReplayableError("its attention mask does not cover its cache")
        self._rows, window = room.shape[0], None
        if self._on_host:
            first, end, capacity = 0, end - first, layer._capacity
            self._numbers += Tokens.numbers(self._batch, capacity, end, length, self._count, count)
        else:  # a graph is tied to the rooms' addresses, so it is told where its tokens lie
            capacity, window = room.shape[1], getattr(layer, "sliding_window", None)
            if window is None and first:
                raise NotReplayableError("tokens were cut from the front of its cache")
            # A copy from the host would wait, but a kernel takes a number along.
            for number in (end, first, length) if window else (end,):
                self._numbers.append(torch.full((), number, device=self._device))
        if mask is not None:
            padding = torch.zeros(self._rows, capacity, dtype=torch.bool, device=self._device)
            padding[: self._batch, first : end + count] = mask[:, length - end + first :]
            self._numbers.append(padding)
        self._groups.append(_Group(capacity, count, mask is not None, window))

    def _seen_by(self, group: _Group, numbers: Iterator[Tensor]) -> tuple[Tensor, Any]:
        """Its length, and what makes a layer's meaning of that layer's two rooms."""
        if self._on_host:
            positions, totals = next(numbers), next(numbers)
            padding = next(numbers) if group.is_padded else None
            sizes = self._count, group.capacity
            return positions[0], functools.partial(Tokens.of, positions, totals, sizes, padding)
        end = next(numbers)
        first, length = (next(numbers), next(numbers)) if group.window else (None, end)
        padding = next(numbers) if group.is_padded else None
        places = Places(self._rows, group.capacity, group.added, first, end, padding, group.window)
        return length, functools.partial(Slots, places=places)

    def _stand_in_cache(self) -> Any:
        numbers, memory = iter(self._numbers), dict[Any, Tensor]()
        shared = [self._seen_by(group, numbers) for group in self._groups]
        rooms = self.tensors[: 2 * len(self._places)]
        is_hybrid = any(type(layer) is GrowingHybridLayer for layer in self._own)
        kind = _HybridStepLayer if is_hybrid else _StepLayer
        layers = [
            kind(shared[place][0], shared[place][1](keys, values), memory)
            for keys, values, place in zip(rooms[::2], rooms[1::2], self._places, strict=True)
        ]
        for layer, real in zip(layers, self._own, strict=False):
            layer.is_sliding = real.is_sliding
        cache, count = copy.copy(self._cache), len(self._own)
        if self._encoded is None:
            cache.layers = [*self._among_recurrent(iter(layers))]
            return cache
        cache.is_updated = dict(cache.is_updated)
        for name, part in (("self", layers[:count]), ("cross", layers[count:])):
            setattr(cache, f"{name}_attention_cache", _with_layers(cache, name, part))
        return cache

    def _among_recurrent(self, attending: Iterator[Any]) -> Iterator[Any]:
        for real in self._cache.layers:
            layer = next(attending) if isinstance(real, GrowingLayer) else None
            if self._recurrent and type(real) in _RECURRENT:
                layer = self._recurrent.stand_in(real, layer)
            yield real if layer is None else layer


class _StepLayer(DynamicLayer):  # type: ignore[misc]
    """It tells its length as a tensor, and its capacity as its size, as a static layer does."""

    def __init__(self, length: Tensor, tokens: Tokens | Slots, memory: dict[Any, Tensor]) -> None:
        """The stand-ins of all layers share `memory`, which on a GPU is not free."""
        self.is_initialized, self._tokens, self._length = True, tokens, length
        for name, room in (("keys", tokens.keys), ("values", tokens.values)):
            form = (*room.transpose(1, 2).shape,), room.dtype, room.device
            if form not in memory:
                memory[form] = standing_for(None, *form)
            setattr(self, name, stand_in := memory[form].view(form[0]))
            setattr(stand_in, MEANING, tokens)

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        self._tokens.write(*(s.transpose(1, 2).flatten(0, 1) for s in (key_states, value_states)))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        length = self._length.view(())
        setattr(length, MEANING, None)
        return length

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self._tokens.keys.shape[1], 0


class _HybridStepLayer(_StepLayer, LinearAttentionLayer):  # type: ignore[misc]
    pass


_OUTPUT_CLASSES: dict[str, type] = {}


def _described(output: Any, cache: Any, encoded: Tensor | None) -> Any:
    if not isinstance(output, ModelOutput):
        raise NotReplayableError("it returns a tuple")
    kind = type(output)
    _OUTPUT_CLASSES[name := f"{kind.__module__}.{kind.__qualname__}"] = kind
    marks = {id(cache): _CACHE, id(encoded): _ENCODED}
    return name, {field: marks.get(id(value), value) for field, value in output.items()}


def _with_layers(cache: Any, name: str, layers: list[Any]) -> Any:
    part = copy.copy(getattr(cache, f"{name}_attention_cache"))
    part.layers = layers
    return part


def _layers_of(model: Any, cache: Any) -> tuple[list[Any], list[Any] | None, list[Any]]:
    """Those that a step adds keys to, those that hold what the encoder gave, and the recurrent."""
    parts = [cache]
    if type(cache) is EncoderDecoderCache:
        parts = [cache.self_attention_cache, cache.cross_attention_cache]
        if not all(cache.is_updated.values()):
            raise NotReplayableError("it is the first step")
    for part in parts:
        kinds = {*map(type, part.layers)} if type(part) is DynamicCache else set()
        is_hybrid = part is cache and not kinds.isdisjoint(_RECURRENT)
        others = kinds - {*_RECURRENT, DummyLayer} if is_hybrid else kinds
        is_known = all(issubclass(k, GrowingLayer) and k not in _RECURRENT for k in others)
        if not (kinds and is_known) or part.offloading:
            raise NotReplayableError("its cache is the caller's own, or has other kinds of layers")
    # It has no static layer for keys beside a state, and so says no for all such models.
    if not (model._can_compile_fullgraph or GrowingHybridLayer in kinds):
        raise NotReplayableError("transformers does not run it on a cache of a fixed size")
    if not is_hybrid:
        return parts[0].layers, parts[1].layers if len(parts) > 1 else None, []
    own = [layer for layer in cache.layers if GrowingLayer in type(layer).__mro__]
    return own, None, [layer for layer in cache.layers if type(layer) in _RECURRENT]


@functools.lru_cache(maxsize=64)
def mixes_rows(config_class: type) -> bool:
    return "expert_capacity" in inspect.signature(config_class).parameters


def _new_tokens(ids: Any) -> tuple[int, int]:
    if type(ids) is not Tensor or ids.dim() != 2 or not 0 < ids.shape[1] <= MOST_TOKENS:
        raise NotReplayableError(f"it is not a step of 1 to {MOST_TOKENS} token ids")
    return ids.shape[0], ids.shape[1]


def _encoded(outputs: Any) -> Tensor:
    if not isinstance(outputs, ModelOutput) or [*outputs] != ["last_hidden_state"]:
        raise NotReplayableError("its encoder gives more than its last hidden states")
    return outputs.last_hidden_state  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def _parameters(forward: Forward) -> list[str]:
    return [*inspect.signature(forward).parameters][1:]
