"""What layers that keep their weight in blocks have in common: storing, moving and sharing it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.shared.blocks.weight import QuantizedWeight
from kernel_loader.nn._layer_weight import LayerWeight, refuse_write

_FORMAT_BYTES = 8


class BlockLayer(torch.nn.Module):
    format: str
    _packed: Tensor
    _dtype = torch.float32  # that of the float weight, had it stayed
    _tied: Sequence["BlockLayer"] = ()  # every layer on these blocks, if there are several

    def _sizes(self) -> tuple[int, int]:
        raise NotImplementedError

    def _hold(self, weight: QuantizedWeight) -> None:
        self.format = weight.format
        self._buffers["_packed"] = weight._packed  # a buffer, so that `to` moves it
        self._buffers["weight"] = None  # transformers ties only parameters and buffers
        self._non_persistent_buffers_set |= {"_packed", "weight"}

    def _blocks(self) -> QuantizedWeight:
        return QuantizedWeight._of(self._packed, self.format, *self._sizes())

    @property
    def weight(self) -> Any:
        weight: Any = LayerWeight._of(self._packed, self.format, *self._sizes())
        weight.dtype = self._dtype
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif getattr(value, "_packed", None) is not self._packed:  # else it is being tied again
            refuse_write()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._dtype = fn(self._packed.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for layer in self._tied:
            layer._packed = self._packed
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Of tied layers, the first carries the blocks."""
        carries = not self._tied or self._tied[0] is self
        buffers = {**self._buffers, "_packed": self._blocks() if carries else None}
        return {**super().__getstate__(), "_buffers": buffers}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = state["_buffers"]["_packed"]
        buffers = {**state["_buffers"], "_packed": None if weight is None else weight._packed}
        super().__setstate__({**state, "_buffers": buffers})  # type: ignore[no-untyped-call]
        # Tied layers refer to each other, so only the last to be restored finds the rest ready.
        if self._tied and all("_buffers" in vars(layer) for layer in self._tied):
            for layer in (self, *self._tied):
                layer._packed = self._tied[0]._packed

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        name = self.format.encode().ljust(_FORMAT_BYTES)
        destination[f"{prefix}weight"] = self._blocks().to_gguf()
        destination[f"{prefix}weight_format"] = torch.tensor(
            [*name], dtype=torch.uint8, device="cpu"
        )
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
        blocks, name = others.pop(key, None), others.pop(f"{key}_format", None)
        if blocks is None:
            missing_keys.append(key)
        else:
            try:
                self._load_blocks(
                    blocks, name, local_metadata.get("assign_to_params_buffers", False)
                )
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{key}: {error}")
                return
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_blocks(self, blocks: Tensor, name: Tensor | None, keep_device: bool) -> None:
        format = self.format if name is None else bytes(name.tolist()).decode().strip()
        weight = QuantizedWeight.from_gguf(blocks, format)
        if weight.shape != (shape := self._sizes()):
            raise ValueError(f"the stored weight has shape {tuple(weight.shape)}, not {shape}")
        if not keep_device:
            weight = weight.to(self._packed.device)
        for layer in (self, *self._tied):
            layer._hold(weight)
