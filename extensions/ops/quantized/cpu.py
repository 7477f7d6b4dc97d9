"""The launches on quantized weights."""

from torch import Tensor

from kernel_loader.extensions.core.indices import OutOfRange
from kernel_loader.extensions.runtime.native import NativeLibrary
from kernel_loader.extensions.shared.blocks.formats import NUMBERS, Name
from kernel_loader.extensions.shared.blocks.gradient import gradient_of_x


class QuantizedRows:
    _only_arranges = True

    def __init__(self, library: NativeLibrary) -> None:
        self._look_up = library.look_up

    def forward(self, ids: Tensor, packed: Tensor, format: Name, count: int, out: Tensor) -> None:
        try:
            self._look_up(ids, packed, NUMBERS[format], count, out)
        except ValueError as error:
            raise OutOfRange(f"{error}, which has {count} rows") from None


class QuantizedProduct:
    def __init__(self, library: NativeLibrary) -> None:
        self.forward, self._library = library.forward, library

    def backward(self, grad_out: Tensor, packed: Tensor, format: Name, inputs: int) -> Tensor:
        return gradient_of_x(self._library, grad_out, packed, NUMBERS[format], inputs)
