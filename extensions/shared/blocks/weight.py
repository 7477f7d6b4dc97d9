"""`QuantizedWeight`: a matrix in one of GGUF's block formats."""

import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.arguments import FLOAT_DTYPES, check_dtype
from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.runtime.pages import bytes_on_huge_pages
from kernel_loader.extensions.shared.blocks import planes
from kernel_loader.extensions.shared.blocks.encoding import encode, encode_in_one_pass, has_one_pass
from kernel_loader.extensions.shared.blocks.formats import FORMATS, PANEL_ROWS, pack, unpack

_SLAB_VALUES = 1 << 20  # converted at once, which bounds the working memory
_GPU_SLABS = 16  # taken together there, where each step costs a launch


class QuantizedWeight:
    """An `(outputs, inputs)` matrix for `quantized_linear`. It never changes.

    Make one with `quantize` or `from_gguf`. It owns its memory, and pickles as GGUF's bytes.
    """

    __module__ = "kernel_loader"  # the name that pickles hold

    _packed: Tensor  # in panels or in planes, as its device's kernels read it
    _plan_key: tuple[str, int, int, torch.device]  # format, outputs, inputs and device

    def __init__(self) -> None:
        raise TypeError("use QuantizedWeight.quantize or QuantizedWeight.from_gguf")

    @classmethod
    def quantize(cls, weight: Tensor, format: str = "q8_0") -> "QuantizedWeight":
        """Round a float matrix to the blocks of any format."""
        format = format_named(format, FORMATS)
        _check_matrix("weight", weight, FLOAT_DTYPES, "(outputs, inputs)")
        inputs = weight.shape[1]
        check_width("weight", inputs, format)
        if has_one_pass(weight, format) and not planes.uses_planes(weight.device):
            packed = empty_packed(format, len(weight), inputs, weight.device)
            return cls._of(encode_in_one_pass(weight, packed), format, len(weight), inputs)
        return cls._from_rows(weight, lambda rows: encode(rows, format), format, inputs)

    @classmethod
    def from_gguf(cls, blocks: Tensor, format: str) -> "QuantizedWeight":
        """From uint8 `(outputs, bytes per row)`, as a GGUF file holds a tensor. It copies them."""
        format = format_named(format, FORMATS)
        if hasattr(blocks, "__array_interface__"):  # the gguf package reads files into NumPy
            blocks = torch.tensor(blocks)
        _check_matrix("blocks", blocks, (torch.uint8,), "(outputs, bytes per row)")
        values, size, *_ = FORMATS[format]
        count, spare = divmod(blocks.shape[1], size)
        if spare:
            raise ValueError(
                f"blocks has {blocks.shape[1]} bytes in a row; "
                f"{format} needs a multiple of {size}, for each {values} inputs"
            )

        def checked(rows: Tensor) -> Tensor:
            split = rows.reshape(len(rows), count, size)
            if FORMATS[format].has_bad_scale(split):
                raise ValueError(f"blocks has a scale that is not finite; is it really {format}?")
            return split

        return cls._from_rows(blocks, checked, format, count * values)

    @property
    def format(self) -> str:
        return self._plan_key[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._plan_key[1:3])

    @property
    def device(self) -> torch.device:
        return self._plan_key[3]

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return self._packed.numel()

    def to_gguf(self) -> Tensor:
        """A copy of its blocks: uint8 `(outputs, bytes per row)`."""
        return self._rows(lambda blocks: blocks, torch.uint8, FORMATS[self.format].size)

    def dequantize(self) -> Tensor:
        """Its values, in float32."""
        format = FORMATS[self.format]
        return self._rows(format.decode, torch.float32, format.values)

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        target = torch.device(device)
        return self._moved(lambda packed: packed.to(target), target)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": self.format, "blocks": self.to_gguf()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self.from_gguf(state["blocks"], state["format"])))

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        return self._of(copy.deepcopy(self._packed, memo), *self._plan_key[:3])

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.format} {tuple(self.shape)} on {self.device}>"

    def _bare(self) -> "QuantizedWeight":
        """Without what a layer's weight adds, which is a tensor too."""
        return self

    def _moved(self, move: Callable[[Tensor], Tensor], device: torch.device) -> "QuantizedWeight":
        """A GPU does the repacking, whether the weight comes or goes."""
        is_leaving = self._packed.is_cuda and device.type != "meta"
        source = self._packed_as(planes.uses_planes(device)) if is_leaving else self
        return self._of(move(source._packed), *self._plan_key[:3])._settled()

    def _settled(self) -> "QuantizedWeight":
        """Packed for the device that it is on."""
        return self._packed_as(planes.uses_planes(self.device))

    def _packed_as(self, in_planes: bool) -> "QuantizedWeight":
        if planes.is_planes(self._packed) == in_planes:
            return self
        format, outputs, inputs, device = self._plan_key
        packed = _filled(self._gguf_rows, format, outputs, inputs, device, in_planes)
        return self._of(packed, format, outputs, inputs)

    def _gguf_rows(self, rows: slice) -> Tensor:
        """GGUF's (rows, blocks, bytes), for rows from the start of a panel."""
        format, _, inputs, _ = self._plan_key
        panels = self._packed[rows.start // PANEL_ROWS : -(-rows.stop // PANEL_ROWS)]
        if planes.is_planes(panels):
            blocks = planes.from_planes(panels.flatten(0, 1), format, inputs)
        else:
            blocks = unpack(panels, FORMATS[format])
        return blocks[: rows.stop - rows.start]

    @classmethod
    def _of(cls, packed: Tensor, format: str, outputs: int, inputs: int) -> "QuantizedWeight":
        made = object.__new__(cls)
        made._packed, made._plan_key = packed, (format, outputs, inputs, packed.device)
        return made

    @classmethod
    def _from_rows(
        cls, matrix: Tensor, to_blocks: Callable[[Tensor], Tensor], format: str, inputs: int
    ) -> "QuantizedWeight":
        sizes, in_planes = (format, len(matrix), inputs), planes.uses_planes(matrix.device)
        packed = _filled(lambda rows: to_blocks(matrix[rows]), *sizes, matrix.device, in_planes)
        return cls._of(packed, *sizes)

    def _rows(self, convert: Callable[[Tensor], Tensor], dtype: torch.dtype, each: int) -> Tensor:
        format, outputs, inputs, device = self._plan_key
        width = inputs // FORMATS[format].values * each
        if not can_read(self._packed):  # a tracer would record every slab
            return convert(self._gguf_rows(slice(0, outputs))).reshape(outputs, width)
        matrix = self._packed.new_empty((outputs, width), dtype=dtype)
        for _, rows in slabs(outputs, inputs, device):
            matrix[rows] = convert(self._gguf_rows(rows)).flatten(1)
        return matrix


def format_named(format: object, known: Collection[str]) -> str:
    """GGUF's own tools spell the names in capitals."""
    if not isinstance(format, str):
        raise TypeError(f"format must be a string, not {type(format).__name__}")
    if format.lower() not in known:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(known)}")
    return format.lower()


def check_width(name: str, inputs: int, format: str) -> None:
    if inputs % (values := FORMATS[format].values):
        raise ValueError(f"{name} has {inputs} inputs; {format} needs a multiple of {values}")


def _filled(
    blocks_of: Callable[[slice], Tensor],
    format: str,
    outputs: int,
    inputs: int,
    device: torch.device,
    in_planes: bool,
) -> Tensor:
    packed = empty_packed(format, outputs, inputs, device, in_planes)
    for panels, rows in slabs(outputs, inputs, device) if not packed.is_meta else ():
        blocks = blocks_of(rows)
        packed[panels] = (
            planes.to_planes(blocks, format) if in_planes else pack(blocks, FORMATS[format])
        )
    return packed


def empty_packed(
    format: str, outputs: int, inputs: int, device: torch.device | None, in_planes: bool = False
) -> Tensor:
    values, size, *_ = FORMATS[format]
    panels = (-(-outputs // PANEL_ROWS), inputs // values, PANEL_ROWS * size)
    shape = planes.planes_shape(format, outputs, inputs) if in_planes else panels
    packed = torch.empty(shape, dtype=torch.uint8, device=device)
    if packed.is_cpu and can_read(packed):
        return bytes_on_huge_pages(packed.numel()).view(shape)
    return packed


def slabs(
    outputs: int, inputs: int, device: torch.device | None = None
) -> Iterator[tuple[slice, slice]]:
    """Runs of whole panels, each with its rows."""
    values = _SLAB_VALUES * (_GPU_SLABS if device and device.type == "cuda" else 1)
    panels = max(values // (PANEL_ROWS * inputs), 1) if inputs else 1
    for row in range(0, outputs if inputs else 0, panels * PANEL_ROWS):
        first = row // PANEL_ROWS
        yield slice(first, first + panels), slice(row, min(row + panels * PANEL_ROWS, outputs))


def _check_matrix(name: str, matrix: object, dtypes: tuple[torch.dtype, ...], meaning: str) -> None:
    if not isinstance(matrix, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(matrix).__name__}")
    if matrix.layout is not torch.strided or matrix.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    check_dtype(name, matrix, dtypes)
    if matrix.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(matrix.shape)}; it must be {meaning}")
