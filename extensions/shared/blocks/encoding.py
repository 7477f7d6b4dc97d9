"""From floats to GGUF's blocks.

Without emphasis, q8_0 is rounded as GGUF's own tools round it. The other formats try many scales
for each group, fit the best by least squares, and then take a neighbour that a block can store.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kernel_loader.extensions.shared.blocks.formats import FORMATS, joined_fields
from kernel_loader.extensions.shared.blocks.kernels import kernels_for
from kernel_loader.extensions.shared.blocks.search import Grids, best_fit, best_of, inverse

_MOST_HALF, _LEAST_HALF = 65504.0, 2.0**-24


def encode(rows: Tensor, format: str, emphasis: Tensor | None = None) -> Tensor:
    """From (rows, inputs) floats to (rows, blocks, bytes).

    `emphasis` says how many times a squared error counts in each column. It is 1 for most.
    """
    check_values(rows, format)
    size, encoder = FORMATS[format].values, _ENCODERS[format].encode
    values = rows.detach().contiguous().float().unflatten(1, (-1, size))
    blocks = encoder(values, None)
    if emphasis is not None:
        by_block = emphasis.to(rows.device).view(-1, size)
        if len(some := (by_block != 1).any(1).nonzero()[:, 0]):
            blocks[:, some] = encoder(values[:, some], by_block[some])
    return blocks


def has_one_pass(matrix: Tensor, format: str) -> bool:
    is_plain = format == "q8_0" and matrix.dtype is not torch.float64 and not matrix.is_neg()
    return is_plain and matrix.numel() > 0 and kernels_for(matrix.detach()) is not None


def encode_in_one_pass(matrix: Tensor, out: Tensor) -> Tensor:
    """Fills GGUF's (rows, blocks, bytes), or a CPU's panels."""
    kernels = kernels_for(matrix := matrix.detach())
    assert kernels
    try:
        kernels.encode_q8_0(matrix, _ENCODERS["q8_0"].largest, out)
    except ValueError:
        check_values(matrix, "q8_0")  # which says more
        raise
    return out


def check_values(weight: Tensor, format: str) -> None:
    """Whatever passes can be encoded."""
    extremes = torch.stack(torch.aminmax(weight.detach()))
    if not float(extremes.abs().max()) <= _ENCODERS[format].largest:
        fault = f"is too large for {format}" if extremes.isfinite().all() else "is not finite"
        raise ValueError(f"weight has a value that {fault}")


def _q8_0(groups: Tensor, emphasis: Tensor | None) -> Tensor:
    if emphasis is not None:
        places = 127 - torch.arange(32, dtype=torch.float32, device=groups.device) / 4
        scales = _unit(groups.abs().amax(-1, keepdim=True) / places, 1)
        grids = Grids(scales, None, -127, 127)
        scales = scales.gather(-1, best_of(groups, emphasis.expand_as(groups), grids))
        return _block(scales.half(), grids._replace(scales=scales).codes(groups).to(torch.int8))
    if has_one_pass(groups, "q8_0"):
        blocks = groups.new_empty((*groups.shape[:-1], FORMATS["q8_0"].size), dtype=torch.uint8)
        return encode_in_one_pass(groups.flatten(1), blocks)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    scaled = groups * inverse(scales)
    # The cast truncates. With the float just below a half, only halves go away from zero.
    codes = scaled.add_(scaled.sign(), alpha=0.5 - 2**-25).to(torch.int8)
    return _block(_half(scales), codes)


def _centred(groups: Tensor, emphasis: Tensor | None, bits: int) -> Tensor:
    """q4_0 and q5_0."""
    grid = _fit_centred(groups, _importance(groups, emphasis), bits)
    scales = _half(grid.scales)
    codes = grid._replace(scales=scales.float()).codes(groups) - grid.low
    return _block(scales, *_low_bits_last(codes, bits))


def _from_least(groups: Tensor, emphasis: Tensor | None, bits: int) -> Tensor:
    """q4_1 and q5_1."""
    importance = _importance(groups, emphasis)
    grid = _fit_from_least(groups, importance, groups.amin(-1, keepdim=True), bits)
    assert grid.leasts is not None
    scales, leasts = _half(grid.scales), _half(grid.leasts)
    codes = grid._replace(scales=scales.float(), leasts=leasts.float()).codes(groups)
    return _block(scales, leasts, *_low_bits_last(codes, bits))


def _super_block(blocks: Tensor, emphasis: Tensor | None, bits: int) -> Tensor:
    """q4_k and q5_k. Scales and leasts are multiples of the block's. No least is positive."""
    groups = blocks.unflatten(-1, (8, 32))
    importance = _importance(groups, emphasis)
    grid = _fit_from_least(groups, importance, groups.amin(-1, keepdim=True).clamp(max=0), bits)
    assert grid.leasts is not None
    wanted = torch.stack([grid.scales + grid.leasts.relu() / grid.high, -grid.leasts]).relu()
    units = _unit(wanted.amax(-2, keepdim=True), 63)
    near = torch.arange(-1, 3, device=blocks.device)
    moves = torch.cartesian_prod(near, near).T[:, None, None, None]
    factors = ((wanted * inverse(units)).floor() + moves).clamp_(0, 63)

    def grids_of(factors: Tensor) -> Grids:
        return grid._replace(scales=units[0] * factors[0], leasts=-units[1] * factors[1])

    chosen = best_of(groups, importance, grids_of(factors))
    factors = factors.gather(-1, chosen.expand(2, *chosen.shape))
    codes = grids_of(factors).codes(groups).to(torch.uint8).flatten(-2)
    first, later = factors[..., 0].to(torch.uint8).chunk(2, -1)
    own, shared = first | later >> 4 << 6, later[0] & 15 | later[1] << 4
    fifth_bits = [joined_fields(codes >> 4, 1, 32)] if bits == 5 else []
    return _block(
        *units[..., 0].half(), *own, shared, *fifth_bits, joined_fields(codes & 15, 4, 32)
    )


def _q6_k(blocks: Tensor, emphasis: Tensor | None) -> Tensor:
    groups = blocks.unflatten(-1, (16, 16))
    importance = _importance(groups, emphasis)
    grid = _fit_centred(groups, importance, 6)
    unit = _unit(_extreme(grid.scales[..., 0]), -128)[..., None]
    moves = torch.arange(-3, 5, device=blocks.device)
    factors = ((grid.scales * inverse(unit)).floor() + moves).clamp_(-128, 127)
    factors = factors.gather(-1, best_of(groups, importance, grid._replace(scales=unit * factors)))
    codes = (grid._replace(scales=unit * factors).codes(groups) + 32).to(torch.uint8).flatten(-2)
    bits = joined_fields(codes & 15, 4, 64), joined_fields(codes >> 4, 2, 32)
    return _block(*bits, factors[..., 0].to(torch.int8), unit[..., 0].half())


def _mxfp4(groups: Tensor, emphasis: Tensor | None) -> Tensor:
    """Of the two powers at which the largest value is near the largest code, the better."""
    sizes = groups.abs()
    powers = (sizes.amax(-1, keepdim=True).log2().floor() - 3).clamp(-126, 124)
    units = sizes * (-powers).exp2()

    def rounded(x: Tensor) -> Tensor:
        steps = 1 + (x > 4) + 2 * (x > 8)
        return ((x / steps).round() * steps).clamp(max=12)

    low, high = rounded(units), rounded(units / 2)
    gains = (units - low).square() - (units - 2 * high).square()
    gain = (gains if emphasis is None else gains * emphasis).sum(-1, keepdim=True)
    points = torch.where(gain > 0, high, low)
    codes = points - (points - 4).relu() / 2 - (points - 8).relu() / 4 + 8 * (groups < 0)
    return _block((powers + (gain > 0) + 128).to(torch.uint8), *_low_bits_last(codes, 4))


def _importance(groups: Tensor, emphasis: Tensor | None) -> Tensor:
    """A model suffers more from an error in a large weight."""
    sizes = groups.abs()
    sizes += sizes.mean(-1, keepdim=True)
    return sizes if emphasis is None else sizes * emphasis.view(groups.shape[1:])


def _fit_centred(groups: Tensor, importance: Tensor, bits: int) -> Grids:
    """The value of the greatest magnitude goes near the code that has no opposite."""
    reach = 1 << bits - 1
    places = torch.arange(32, dtype=torch.float32, device=groups.device) * reach / 128 - reach - 1
    return best_fit(groups, importance, Grids(_extreme(groups) / places, None, -reach, reach - 1))


def _fit_from_least(groups: Tensor, importance: Tensor, least: Tensor, bits: int) -> Grids:
    """Each end of the grid is tried some fractions of a step inside and outside the values."""
    high = (1 << bits) - 1
    margins = groups.new_tensor([0, -0.3, 0.3, -0.6, -0.15, 0.15, -0.45, 0.6])
    below, above = torch.cartesian_prod(margins[:4], margins).T
    scales = (groups.amax(-1, keepdim=True) - least) / (high - below - above)
    return best_fit(groups, importance, Grids(scales, least - scales * below, 0, high))


def _extreme(groups: Tensor) -> Tensor:
    least, most = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    return torch.where(most > -least, most, least)


def _half(scales: Tensor) -> Tensor:
    return scales.clamp(-_MOST_HALF, _MOST_HALF).half()


def _unit(extreme: Tensor, factor: int) -> Tensor:
    """A float16 value of which `factor` reach the extreme, also among the coarse subnormals."""
    unit = extreme / factor
    return _half(unit + unit.sign() * _LEAST_HALF / 2).float()


def _low_bits_last(codes: Tensor, bits: int) -> list[Tensor]:
    codes = codes.to(torch.uint8)
    return [
        *([joined_fields(codes >> 4, 1, 1)] if bits == 5 else []),
        joined_fields(codes & 15, 4, 16),
    ]


def _block(*fields: Tensor) -> Tensor:
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], -1)


class _Encoder(NamedTuple):
    encode: Callable[[Tensor, Tensor | None], Tensor]  # of (rows, blocks, values), and emphasis
    largest: float


_ENCODERS = {
    "q8_0": _Encoder(_q8_0, 127 * _MOST_HALF),
    "q4_0": _Encoder(functools.partial(_centred, bits=4), 8 * _MOST_HALF),
    "q4_1": _Encoder(functools.partial(_from_least, bits=4), _MOST_HALF),
    "q5_0": _Encoder(functools.partial(_centred, bits=5), 16 * _MOST_HALF),
    "q5_1": _Encoder(functools.partial(_from_least, bits=5), _MOST_HALF),
    "q4_k": _Encoder(functools.partial(_super_block, bits=4), 63 * _MOST_HALF),
    "q5_k": _Encoder(functools.partial(_super_block, bits=5), 63 * _MOST_HALF),
    "q6_k": _Encoder(_q6_k, 32 * 127 * _MOST_HALF),
    "mxfp4": _Encoder(_mxfp4, 12 * 2.0**124),
}
