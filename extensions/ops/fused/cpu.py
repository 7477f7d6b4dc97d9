"""The launch of `fused_linear`, by the library that reads its kind of weight."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from kernel_loader.extensions.runtime.native import NativeLibrary


class Products:
    _only_arranges = True

    def __init__(self, floats: NativeLibrary, blocks: NativeLibrary) -> None:
        self._floats, self._blocks = floats.fused, blocks.fused

    def kernel_for(self, inputs: Mapping[str, Any]) -> Callable[..., None]:
        return self._floats if inputs["format"] < 0 else self._blocks

    def forward(
        self, out: Tensor, out_2: Tensor | None, out_3: Tensor | None, **inputs: Any
    ) -> None:
        kernel: Any = self.kernel_for(inputs)
        fields = {name: value for name, value in inputs.items() if name in kernel.fields}
        kernel(**fields, out=out, out_2=out_2, out_3=out_3)
