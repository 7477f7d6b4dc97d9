"""How a kernel's work is divided among programs. Only `splits_of` depends on a length."""

from collections.abc import Callable
from typing import NamedTuple

from triton.runtime.errors import OutOfResources

from kernel_loader.extensions.shared.triton.launch import GpuFacts


class Tile(NamedTuple):
    own: int  # the rows of scores that a program owns
    step: int  # the other side's tokens that it takes at a time
    warps: int
    stages: int  # of the pipeline that loads them


class Kind(NamedTuple):
    """All that a tile depends on."""

    kernel: str
    gpu: GpuFacts
    width: int  # the larger head size, as a power of two
    is_half: bool
    is_busy: bool  # a mask, ALiBi or dropout takes registers of its own
    group: int
    is_indirect: bool  # whether keys are found through a block table
    is_capped: bool = False


# By width. These are the largest for which the compiler spills no register, with the shared memory
# of the smallest GPU that takes them.
# fmt: off
_HALF = {
    "sm90": {
        "prefill": {64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 32, 8, 3)},
        "backward_queries": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 32, 8, 3)},
        "backward_keys": {64: (64, 32, 4, 3), 128: (128, 32, 8, 3), 256: (64, 16, 8, 3)},
    },
    "nvidia": {
        "prefill": {64: (64, 64, 4, 3), 128: (128, 32, 8, 3), 256: (64, 16, 4, 3)},
        "backward_queries": {64: (64, 32, 4, 3), 128: (128, 16, 8, 3), 256: (32, 32, 8, 2)},
        "backward_keys": {64: (64, 16, 4, 3), 128: (64, 32, 8, 3), 256: (32, 32, 8, 2)},
    },
    "amd": {
        "prefill": {64: (128, 64, 4, 2), 128: (128, 64, 4, 2), 256: (64, 32, 4, 1)},
        "backward_queries": {64: (128, 32, 4, 1), 128: (128, 32, 4, 1), 256: (64, 16, 4, 1)},
        "backward_keys": {64: (128, 32, 4, 1), 128: (64, 32, 4, 1), 256: (64, 16, 4, 1)},
    },
}
# These were 6 to 9% faster on an H100, on windows and packed rows. The second spills a few
# registers, and twice as many with a softcap.
_TIMED = {("sm90", "prefill", 128): (64, 64, 4, 3), ("sm90", "backward_keys", 128): (64, 32, 4, 3)}
# Without matrix instructions, a thread holds whole rows of both factors of a product.
_FLOAT32 = {64: (32, 32, 8, 2), 128: (32, 16, 8, 2), 256: (16, 16, 4, 2)}
# fmt: on
_NARROWEST = 64
_LEAST = 16  # of each side of a matrix product
_DECODE_BYTES = 16 * 1024  # of the keys in one step

_MOST_SPLITS = 128
_RESIDENT = 2  # programs on each processor that keep memory busy
_MOST_WAVES = 8
_STEPS_WORTH_A_SPLIT = 16

_tiles: dict[Kind, Tile] = {}


def with_tile(kind: Kind, run: Callable[[Tile], None]) -> None:
    """Where a GPU lacks the memory for a tile, Triton refuses to launch, and a smaller one runs."""
    tile = _tiles.get(kind) or _tiles.setdefault(kind, _first_choice(kind))
    while True:
        try:
            return run(tile)
        except OutOfResources:
            if (smaller := _smaller(tile)) == tile:
                raise
            tile = _tiles[kind] = smaller


def splits_of(keys: int, tile: Tile, programs: int, gpu: GpuFacts) -> int:
    """Among how many programs to share up to `keys`, where each split needs `programs`.

    Enough to fill the GPU, and more for long rows, so that the longest does not finish alone.
    """
    steps, filling = -(-keys // tile.step), _RESIDENT * gpu.processors
    balancing = min(steps // _STEPS_WORTH_A_SPLIT, _MOST_WAVES * filling // programs)
    return max(1, min(max(filling // programs, balancing), steps, _MOST_SPLITS))


def _first_choice(kind: Kind) -> Tile:
    """Triton shares the stages between a load and the load of its address."""
    tile = _for_direct_loads(kind)
    is_deep = kind.is_indirect and not kind.gpu.is_amd
    return tile._replace(stages=2 * tile.stages - 1) if is_deep else tile


def _for_direct_loads(kind: Kind) -> Tile:
    width, gpu = max(kind.width, _NARROWEST), kind.gpu
    if kind.kernel == "decode":
        if not kind.is_half:
            return Tile(_LEAST, *_FLOAT32[width][1:])
        step = min(_DECODE_BYTES // (2 * width), 64)
        return Tile(_LEAST if kind.group <= 4 else 32, step, 4, 2 if gpu.is_amd else 3)
    if not kind.is_half:
        return Tile(*_FLOAT32[width])
    family = "amd" if gpu.is_amd else "sm90" if gpu.arch == "sm90" else "nvidia"
    tile = Tile(*_HALF[family][kind.kernel][width])
    if not (kind.is_capped and kind.kernel == "backward_keys"):
        tile = Tile(*_TIMED.get((family, kind.kernel, width), tile))
    if kind.is_busy and (kind.kernel, width) != ("prefill", 128):  # which has registers to spare
        return tile._replace(step=max(tile.step // 2, _LEAST))
    return tile


def _smaller(tile: Tile) -> Tile:
    if tile.stages > 1:
        return tile._replace(stages=tile.stages - 1)
    return tile._replace(own=max(tile.own // 2, _LEAST), step=max(tile.step // 2, _LEAST))
