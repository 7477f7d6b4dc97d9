"""What layers that keep their weight in blocks have in common: storing, moving and sharing it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Embedding, Linear, Parameter

from kernel_loader.extensions.core.waiting import may_wait_for
from kernel_loader.extensions.shared.blocks.planes import is_planes
from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.nn._adapters import watch_for_adapters
from kernel_loader.nn._frozen_weight import FrozenWeight
from kernel_loader.nn._layer_weight import LayerWeight, TracedWeight
from kernel_loader.nn._read_only import refuse_write

_FORMAT_BYTES = 8
_OWN_BUFFERS = {"_packed", "weight"}


class BlockLayer(torch.nn.Module):
    format: str
    _packed: Tensor
    _float_class: type = Linear  # what it turns back into
    _dtype = torch.float32  # that of the float weight, had it stayed
    _tied: Sequence["BlockLayer"] = ()  # every layer on these blocks, if there are several
    _adapters: Sequence[Any] = ()  # around it, if its float weight would be transposed
    _multiplies = False  # whether its own `forward` computes the product from `weight`

    def _sizes(self) -> tuple[int, int]:
        raise NotImplementedError

    def _hold(self, weight: QuantizedWeight) -> None:
        """Puts it, and the layers that are tied to it, on these blocks."""
        watch_for_adapters()
        for layer in self._tied or [self]:
            layer.format = weight.format
            layer._buffers["_packed"] = weight._packed  # a buffer, so that `to` moves it
            layer._buffers["weight"] = None  # transformers looks for a tied weight among these
            unsaved = layer._non_persistent_buffers_set
            layer._non_persistent_buffers_set = (unsaved - {"weight"}) | {"_packed"}
        self._renew_parameter()

    def _renew_parameter(self) -> None:
        frozen = self._parameters.get("weight")
        if isinstance(frozen, FrozenWeight) and frozen.device == self._packed.device:
            frozen.follow(self._dtype)
            return
        frozen = FrozenWeight.of(self)
        for layer in self._tied or [self]:
            others = {name: p for name, p in layer._parameters.items() if name != "weight"}
            layer._parameters = {"weight": frozen, **others}

    def _note_adapter(self, adapter: torch.nn.Module) -> None:
        if is_transposed(self._float_class):
            self._adapters = [*self._adapters, adapter]

    def _blocks(self) -> QuantizedWeight:
        packed: Any = self._buffers["_packed"]
        weight = QuantizedWeight._of(packed, self.format, *self._sizes())
        # accelerate moves a buffer by itself, which leaves it packed for the former device.
        if is_planes(packed) != packed.is_cuda and may_wait_for(packed):
            with torch.inference_mode(False):
                weight = weight._settled()
            self._buffers["_packed"] = weight._packed
        return weight

    def _substitute(self) -> Tensor | None:
        """The matrix that `torch.func.functional_call` has put in the weight's place, if any."""
        held = self._parameters.get("weight")
        return None if held is None or type(held) is FrozenWeight or held.dim() == 1 else held

    @property
    def weight(self) -> Any:
        if (substitute := self._substitute()) is not None:
            return substitute
        if is_compiling():
            return TracedWeight.of(self._blocks(), self._dtype, self._multiplies)
        weight = LayerWeight.of(self._blocks(), self._dtype, self._multiplies)
        weight._frozen = self._parameters.get("weight")
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, QuantizedWeight):
            if value._packed is not self._packed:  # else it is being tied again
                refuse_write()
        elif not (isinstance(value, Tensor) and value.shape == (0,)):  # as DataParallel's copy is
            refuse_write()

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            refuse_write()
        super().__delattr__(name)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "weight" or isinstance(param, LayerWeight):
            refuse_write()
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._apply_to_weight(fn)
        packed, self._buffers["_packed"] = self._packed, None
        try:
            with self._without_parameter():
                return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers["_packed"] = packed

    def _apply_to_weight(self, fn: Callable[[Tensor], Tensor]) -> None:
        def move(packed: Tensor) -> Tensor:
            moved = fn(packed)  # `Module.type` casts every buffer
            return moved if moved.dtype is torch.uint8 else packed.to(moved.device)

        like = fn(self._packed.new_empty(0, dtype=self._dtype))
        packed = self._blocks()._moved(move, like.device)._packed
        for layer in self._tied or [self]:
            layer._dtype, layer._packed = like.dtype, packed
        self._renew_parameter()

    def _to_floats(self, requires_grad: bool) -> Parameter:
        """Gives it, and the layers that are tied to it, their classes and a float weight back."""
        with torch.inference_mode(False):
            values = self._blocks().dequantize().to(self._dtype)
            if is_transposed(self._float_class):
                values = values.t().contiguous()
            frozen: Any = self._parameters["weight"]
            weight: Parameter = frozen.become(values, requires_grad)
        for layer in self._tied or [self]:
            for adapter in layer._adapters:
                adapter.fan_in_fan_out = True  # or it would merge its transpose
            layer.__class__ = layer._float_class
            for name in ("format", "_dtype", "_tied", "_adapters", "_float_class"):
                vars(layer).pop(name, None)
            layer._buffers = {n: b for n, b in layer._buffers.items() if n not in _OWN_BUFFERS}
            layer._non_persistent_buffers_set -= _OWN_BUFFERS
        return weight

    def __getstate__(self) -> dict[str, Any]:
        """Of tied layers, the first carries the blocks."""
        carries = not self._tied or self._tied[0] is self
        return {
            **super().__getstate__(),  # type: ignore[no-untyped-call]
            "_buffers": {**self._buffers, "_packed": self._blocks() if carries else None},
            "_parameters": {n: p for n, p in self._parameters.items() if n != "weight"},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = state["_buffers"]["_packed"]
        buffers = {**state["_buffers"], "_packed": None if weight is None else weight._packed}
        super().__setstate__({**state, "_buffers": buffers})  # type: ignore[no-untyped-call]
        # Tied layers refer to each other, so only the last to be restored finds the rest ready.
        layers = state.get("_tied", [self])
        if self in layers and all("_buffers" in vars(layer) for layer in layers):
            layers[0]._hold(layers[0]._blocks())

    def __copy__(self) -> "BlockLayer":
        """It shares the blocks, but is not tied."""
        made, state = object.__new__(type(self)), self.__getstate__()
        state.pop("_tied", None)
        state["_buffers"]["_packed"] = self._blocks()
        made.__setstate__(state)
        return made

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        name = self.format.encode().ljust(_FORMAT_BYTES)
        destination[f"{prefix}weight"] = self._blocks().to_gguf()
        codes = torch.tensor([*name], dtype=torch.uint8, device="cpu")
        destination[f"{prefix}weight_format"] = codes
        with self._without_parameter():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, others = f"{prefix}weight", dict(state_dict)
        reports = prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        blocks, name = others.pop(key, None), others.pop(f"{key}_format", None)
        if blocks is None:
            missing_keys.append(key)
        elif name is None and self._was_float_like(blocks):
            self._to_floats(requires_grad=False)
            torch.nn.Module._load_from_state_dict(self, state_dict, *reports)
            return
        else:
            try:
                self._load_blocks(
                    blocks, name, local_metadata.get("assign_to_params_buffers", False)
                )
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{key}: {error}")
                return
        with self._without_parameter():
            super()._load_from_state_dict(others, *reports)

    def _was_float_like(self, matrix: object) -> bool:
        """A layer that `quantize` swapped takes over a stored format, even that of floats."""
        if "_float_class" not in vars(self) or not isinstance(matrix, Tensor):
            return False
        shape = self._sizes()[:: -1 if is_transposed(self._float_class) else 1]
        return matrix.is_floating_point() and matrix.shape == shape

    def _load_blocks(self, blocks: Tensor, name: Tensor | None, keep_device: bool) -> None:
        weight = QuantizedWeight.from_gguf(blocks, self.format if name is None else format_in(name))
        if weight.shape != (shape := self._sizes()):
            raise ValueError(f"the stored weight has shape {tuple(weight.shape)}, not {shape}")
        self._hold(weight if keep_device else weight.to(self._packed.device))

    @contextlib.contextmanager
    def _without_parameter(self) -> Iterator[None]:
        """For torch's own loops over the parameters."""
        parameters = self._parameters
        self._parameters = {name: p for name, p in parameters.items() if name != "weight"}
        try:
            yield
        finally:
            self._parameters = {**parameters, **self._parameters}


def format_in(name: Tensor) -> str:
    """From a state dict's `weight_format`."""
    return bytes(name.tolist()).decode().strip()


def is_transposed(stock: type) -> bool:
    """Any other class that is quantized holds (inputs, outputs), as transformers' Conv1D does."""
    return not issubclass(stock, Linear | Embedding)
