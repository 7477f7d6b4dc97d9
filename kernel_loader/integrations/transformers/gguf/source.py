"""One tensor of a model, as made from those of its file."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.integrations.transformers.gguf.file import GgufFile, Shape


@dataclasses.dataclass
class Source:
    """The parts are joined by rows, and then rows and columns are picked.

    Blocks lie within rows, so moving rows needs no unpacking.
    """

    name: str  # what a file would call the whole
    parts: dict[str, Shape]  # the file's tensors, with the shapes that the model calls for
    rows: Tensor | slice = dataclasses.field(default_factory=lambda: slice(None))
    columns: Tensor | None = None
    convert: Callable[..., Tensor] | None = None  # in place of joining, for the parts' floats

    @property
    def kind(self) -> str:
        """Such as "attn_q", for a weight or a bias of any layer."""
        return kind_of(self.name)

    @property
    def row_count(self) -> int:
        if isinstance(self.rows, Tensor):
            return len(self.rows)
        return len(self._all_rows()[self.rows])

    def reorder(self, order: Tensor) -> None:
        """Row i becomes what row `order[i]` has been."""
        self.rows = self._all_rows()[self.rows][order]

    def block_format(self, file: GgufFile) -> str | None:
        """The format in which `blocks` can give it, if there is one."""
        format, *others = {file.format(name) for name in self.parts}
        if others or format not in FORMATS or self.convert:
            return None
        if self.columns is not None:
            runs = self.columns.view(-1, size := FORMATS[format].values)
            if not torch.equal(runs, runs[:, :1] // size * size + torch.arange(size)):
                return None
        return format

    def blocks(self, file: GgufFile, format: str) -> Tensor:
        """Its rows as GGUF's bytes."""
        values, size, *_ = FORMATS[format]
        parts = [file.bytes(name).view(*shape[:-1], -1) for name, shape in self.parts.items()]
        rows = self._picked(self._joined(parts))
        if self.columns is None:
            return rows
        order = self.columns[::values] // values
        return torch.unflatten(rows, -1, (-1, size))[..., order, :].flatten(-2)

    def floats(self, file: GgufFile) -> Tensor:
        parts = [file.floats(name).view(shape) for name, shape in self.parts.items()]
        try:
            whole = self.convert(*(part.float() for part in parts)) if self.convert else None
        except ValueError as error:
            raise ValueError(f"it is damaged: {self.name} {error}") from None
        rows = self._picked(self._joined(parts) if whole is None else whole)
        return rows if self.columns is None else rows[..., self.columns]

    def _all_rows(self) -> Tensor:
        return torch.arange(sum(shape[row_axis(self.name)] for shape in self.parts.values()))

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(parts, row_axis(self.name))

    def _picked(self, whole: Tensor) -> Tensor:
        return whole[:, self.rows] if row_axis(self.name) else whole[self.rows]


def kind_of(name: str) -> str:
    return name.split(".")[2 if name.startswith("blk.") else 0]


def row_axis(name: str) -> int:
    """A layer's experts are stacked along the first."""
    return int(kind_of(name).endswith("_exps"))
