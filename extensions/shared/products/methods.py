"""How a GPU multiplies for each kind of call, and the sizes on which that is first checked."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernel_loader.extensions.core.call import Call

if TYPE_CHECKING:
    from torch import Tensor

ONE_ROW, EACH_ROW, FEW_ROWS, LIBRARY = "one_row", "each_row", "few_rows", "library"
MOST_ROWS = 16

_NARROW = 4096  # outputs
# A weight of this many outputs takes the tiles of a wide one, so that a check of them is cheap.
_STANDS_FOR_WIDE = 67
_PROBE_ROWS = {ONE_ROW: 1, EACH_ROW: 3, FEW_ROWS: MOST_ROWS - 1, LIBRARY: 64}


def method_for(x: "Tensor", float_weights: Sequence["Tensor"]) -> str:
    rows = x.numel() // (x.shape[-1] or 1)
    if not 0 < rows <= MOST_ROWS or not all(weight.is_contiguous() for weight in float_weights):
        return LIBRARY
    if rows == 1:
        return ONE_ROW
    if x.element_size() == 2:
        return FEW_ROWS
    return LIBRARY if float_weights else EACH_ROW  # no matrix instruction keeps float32


def is_wide(outputs: Sequence[int]) -> bool:
    return bool(sum(outputs) > _NARROW or outputs[0] == _STANDS_FOR_WIDE)


def method_of(call: Call) -> str | None:
    return next(iter(call.limit("methods")), None)


def probe_sizes(call: Call) -> tuple[int, int, int]:
    """Rows, inputs and outputs that get the very code of this call. Each tile has a tail."""
    (inputs,) = call.limit("inputs") or (256,)
    outputs = _STANDS_FOR_WIDE if any(call.limit("wide")) else 35
    return _PROBE_ROWS[method_of(call) or LIBRARY], inputs, outputs
