"""How a product is divided among programs. The tiles were tuned on an H100."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernel_loader.extensions.shared.blocks.planes import Layout
from kernel_loader.extensions.shared.triton.launch import GpuFacts


class Tile(NamedTuple):
    rows: int  # of x
    outputs: int  # rows of the weight
    step: int  # stored columns for each part; with one row, runs of 16 bytes, one for each thread
    parts: int
    warps: int
    stages: int

    @property
    def constants(self) -> tuple[int, int, int, int]:
        """A kernel's ROWS, TILE, STEP and PARTS."""
        return self[:4]

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def across(self, outputs: int, gated: bool = False) -> int:
        return -(-outputs // (self.outputs // 2 if gated else self.outputs))


# By the low bits of a code, and whether the weight is wide: its rows, and the threads.
_ONE_ROW = {
    (0, False): (4, 256), (0, True): (4, 256),
    (8, False): (2, 128), (8, True): (4, 64),
    (4, False): (4, 128), (4, True): (8, 32),
}  # fmt: skip


def one_row_tile(layouts: Sequence[Layout], is_wide: bool, gpu: GpuFacts) -> Tile:
    layout = layouts[0]
    outputs, threads = _ONE_ROW[layout.low_bits, is_wide]
    warp, runs = 64 if gpu.is_amd else 32, -(-layout.width // (16 if layout.low_bits else 8))
    threads = max(min(threads, 1 << (runs - 1).bit_length()), warp)
    return Tile(1, outputs, threads, 1, threads // warp, 1)


def few_rows_tile(layouts: Sequence[Layout], is_wide: bool, gpu: GpuFacts) -> Tile:
    """High bits take shorter steps, and AMD fewer stages, to fit the shared memory."""
    if is_wide and layouts[0].low_bits == 4:
        tile = Tile(16, 64, 64, 2, 2, 4)
    else:
        tile = Tile(16, 16, 64 if any(layout.high_bits for layout in layouts) else 128, 4, 4, 3)
    return tile._replace(stages=2) if gpu.is_amd else tile


def many_rows_tile(layout: Layout, gpu: GpuFacts) -> Tile:
    """For experts, whose rows the host cannot count for cuBLAS. Not tuned."""
    return Tile(64, 64, 32 if layout.low_bits == 4 else 64, 1, 4, 2 if gpu.is_amd else 3)
