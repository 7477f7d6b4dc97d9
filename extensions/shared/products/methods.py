"""How a GPU multiplies for each kind of call, and the sizes on which that is first checked."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernel_loader.extensions.core.call import Call

if TYPE_CHECKING:
    from torch import Tensor

ONE_ROW, EACH_ROW, FEW_ROWS, LIBRARY = "one_row", "each_row", "few_rows", "library"
MANY_ROWS = "many_rows"  # of each expert
MOST_ROWS = 16

_NARROW = 4096  # outputs
# A weight of this many outputs takes the tiles of a wide one, so that a check of them is cheap.
_STANDS_FOR_WIDE = 67
_PROBE_OUTPUTS = 35
_PROBE_ROWS = {ONE_ROW: 1, EACH_ROW: 3, FEW_ROWS: MOST_ROWS - 1, LIBRARY: 64}


def method_for(x: "Tensor", float_weights: Sequence["Tensor"]) -> str:
    rows = x.numel() // (x.shape[-1] or 1)
    has_wide_loads = all(w.is_contiguous() and w.shape[1] % 8 == 0 for w in float_weights)
    if not (0 < rows <= MOST_ROWS and has_wide_loads):
        return LIBRARY
    if rows == 1:
        return ONE_ROW
    if x.element_size() == 2:
        return FEW_ROWS
    return LIBRARY if float_weights else EACH_ROW  # no matrix instruction keeps float32


def grouped_method(x: "Tensor", experts: int) -> str:
    if len(x) <= experts or x.element_size() > 2:
        return ONE_ROW
    return FEW_ROWS if len(x) <= 2 * MOST_ROWS * experts else MANY_ROWS


def is_wide(outputs: Sequence[int]) -> bool:
    return bool(sum(outputs) > _NARROW or outputs[0] == _STANDS_FOR_WIDE)


def method_of(call: Call) -> str | None:
    return next(iter(call.limit("methods")), None)


def probe_sizes(call: Call) -> list[tuple[int, int, int]]:
    """Rows, inputs and outputs that get the very code of this call. Each tile has a tail.

    A traced call may get any sizes later, so it has every tile.
    """
    if method := method_of(call):
        outputs = _STANDS_FOR_WIDE if any(call.limit("wide")) else _PROBE_OUTPUTS
        return [(_PROBE_ROWS[method], call.limit("inputs")[0], outputs)]
    tiles = itertools.product((ONE_ROW, FEW_ROWS), (_PROBE_OUTPUTS, _STANDS_FOR_WIDE))
    ours = [] if call.device == "cpu" else [(_PROBE_ROWS[m], 4352, n) for m, n in tiles]
    return [(_PROBE_ROWS[LIBRARY], 256, _PROBE_OUTPUTS), *ours]


def probe_counts(call: Call) -> list[list[int]]:
    """As `probe_sizes`, with the rows of each of three experts."""
    counts = {ONE_ROW: [2, 0, 1], FEW_ROWS: [19, 0, 2], MANY_ROWS: [70, 0, 40]}
    method = method_of(call) or (ONE_ROW if call.device == "cpu" else None)
    return [counts[method]] if method else [*counts.values()]
