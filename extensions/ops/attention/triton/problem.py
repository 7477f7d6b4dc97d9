"""One call of attention, over contiguous keys or a paged cache, as the kernels take it."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kernel_loader.extensions.ops.attention.triton import forward, visits
from kernel_loader.extensions.ops.attention.triton.scores import Scoring, scoring_for
from kernel_loader.extensions.ops.attention.triton.tiling import Kind, Tile, splits_of, with_tile
from kernel_loader.extensions.shared.triton.launch import WITH_ASSERTIONS, gpu_of, launch

LONGEST = 2**30  # kernels add a window's side to a position in 32 bits
_FEW_QUERIES = 16
_IS_COMPILED = isinstance(forward.prefill, triton.JITFunction)  # and not interpreted
_NO_MASK = (None, 0, 0, 0, None)


class Side(NamedTuple):
    """The queries or the keys."""

    width: int  # the tokens in a row of the batch, or that a row of a block table has room for
    longest: int  # no sequence has more
    starts: Tensor | None = None  # the running totals of the lengths, if they differ
    is_packed: bool = False  # whether all the sequences lie in one row


class Pages(NamedTuple):
    """Where a paged cache keeps each sequence."""

    table: Tensor | None = None
    table_batch: int = 0
    lens: Tensor | None = None
    page: int = 1  # the tokens in a block
    pages: int = 0


_NO_PAGES = Pages()


class Options(NamedTuple):
    """As the launches name them."""

    scale: float | None
    softcap: float
    left: int
    right: int
    slopes: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None


class Problem:
    """q, k and v have four dimensions. Only a paged cache may have gaps in the last one."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        queries: Side,
        keys: Side,
        options: Options,
        pages: Pages = _NO_PAGES,
        grad_out: Tensor | None = None,
    ) -> None:
        self.q, self.k, self.v, self.queries, self.keys, self.pages = q, k, v, queries, keys, pages
        batch, _, self.heads, dim = q.shape
        self.sequences = batch if queries.starts is None else queries.starts.shape[0] - 1
        self._check(options)
        self.group, self.gpu, value_dim = self.heads // k.shape[2], gpu_of(q), v.shape[3]
        self.scoring = self._scoring(options, dim)
        self._mask = _NO_MASK if options.mask is None else self._strided(options.mask)
        slopes = self.scoring.slopes
        self._arguments = (
            q, *q.stride()[:3], k, *k.stride()[:3], v, *v.stride()[:3], *self._mask,
            queries.starts, keys.starts, self.sequences, queries.width, keys.width, self.heads,
            self.scoring, 0 if slopes is None or slopes.shape[0] == 1 else self.heads,
        )  # fmt: skip
        align = alignment(q, k, v) if grad_out is None else alignment(q, k, v, grad_out)
        self._pad_dv, pad_d = _padded(value_dim), _padded(dim)
        self._constants = (
            dim, pad_d, value_dim, self._pad_dv, self.group, align, queries.is_packed,
            keys.is_packed,
        )  # fmt: skip
        is_busy = not (options.mask is None and slopes is None and options.seed is None)
        width, is_half = max(pad_d, self._pad_dv), q.element_size() == 2
        is_paged, is_capped = pages.table is not None, bool(options.softcap)
        self._kind = (self.gpu, width, is_half, is_busy, self.group, is_paged, is_capped)

    @property
    def is_decoding(self) -> bool:
        """Whether the queries are so few that the keys are better shared out."""
        count = self.queries.longest
        return count == 1 or (count <= _FEW_QUERIES and 4 * count <= self.keys.longest)

    def prefill(self, out: Tensor, lse: Tensor | None, saved: Tensor | None) -> None:
        self.run(forward.prefill, *self._paging(), out, lse, saved)

    def decode(self, out: Tensor, lse: Tensor | None) -> None:
        """Over a paged cache, it also asserts that the indices are good."""
        if self.sequences and self.queries.longest:
            with_tile(Kind("decode", *self._kind), lambda tile: self._decode(tile, out, lse))

    def run(self, kernel: Any, *arguments: Any, over_keys: bool = False) -> None:
        """For a kernel whose programs each own a block of queries, or of keys."""
        own = self.keys if over_keys else self.queries
        heads = self.heads // self.group if over_keys else self.heads

        def run(tile: Tile) -> None:
            blocks, rows = -(-own.longest // tile.own), self.sequences
            if own.is_packed:
                blocks, rows = own.width // tile.own + self.sequences, 1
            visited = None if self._mask is _NO_MASK else self._survey(tile, blocks, over_keys)
            self._launch(kernel, rows * heads * blocks, tile, *arguments, visited, blocks)

        if self.sequences and own.longest:
            with_tile(Kind(kernel.fn.__name__, *self._kind), run)

    def _decode(self, tile: Tile, out: Tensor, lse: Tensor | None) -> None:
        queries, keys, left = self.queries, self.keys, self.scoring.left
        longest, pad_dv = queries.longest, self._pad_dv
        programs = self.sequences * self.heads // self.group * -(-longest * self.group // tile.own)
        seen = keys.longest if left is None else min(keys.longest, left + longest + tile.step)
        splits = splits_of(seen, tile, programs, self.gpu)
        rows = self.sequences * longest * self.heads
        parts = out.new_empty(rows * splits * (pad_dv + forward.PART_TAIL.value), dtype=torch.float)
        self._launch(
            forward.decode, programs * splits, tile, *self._paging(), parts, longest, splits
        )
        launch(
            forward.merge, (rows,), out, parts, longest, splits, out, lse,
            queries.starts, queries.width, keys.width, self.heads, self.scoring, *self.pages,
            out.shape[3], pad_dv, queries.is_packed, **WITH_ASSERTIONS,
        )  # fmt: skip

    def _launch(self, kernel: Any, programs: int, tile: Tile, *arguments: Any) -> None:
        launch(
            kernel, (programs,), self.q, *self._arguments, *arguments, *self._constants,
            tile.own, tile.step, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def _paging(self) -> tuple[Any, ...]:
        return *self.pages, column_stride(self.k), column_stride(self.v)

    def _survey(self, tile: Tile, blocks: int, over_keys: bool) -> Tensor:
        """The blocks that the mask leaves each program."""
        mask, batch_stride, head_stride, *strides = self._mask
        lengths = [self.queries.width, self.keys.width]
        band, members = [self.scoring.left, self.scoring.right], 1
        if over_keys:
            lengths, strides, band, members = lengths[::-1], strides[::-1], band[::-1], self.group
        heads, members = (self.heads // members, members) if head_stride else (1, 1)
        programs = (self.sequences if batch_stride else 1) * heads * blocks
        found = self.q.new_empty(programs, -(-lengths[1] // tile.step) + 1, dtype=torch.int32)
        launch(
            visits.survey, (programs,), found, mask, batch_stride, head_stride, *strides,
            heads, members, *lengths, *band, found, tile.own, tile.step, num_warps=8,
        )  # fmt: skip
        return found

    def _scoring(self, options: Options, dim: int) -> Scoring:
        mask, slopes, sinks, p = options.mask, options.slopes, options.sinks, options.dropout_p
        is_biased = slopes is not None or (mask is not None and mask.dtype != torch.bool)
        has_rough_tanh = _IS_COMPILED and not self.gpu.is_amd and self.q.dtype == torch.bfloat16
        return scoring_for(
            dim**-0.5 if options.scale is None else options.scale,
            options.softcap,
            is_biased,
            has_rough_tanh,
            options.left if 0 <= options.left < LONGEST else None,
            options.right if 0 <= options.right < LONGEST else None,
            None if slopes is None else slopes.contiguous(),
            None if sinks is None else sinks.contiguous(),
            options.seed,
            float(p),
            1 / (1 - p) if p < 1 else 0.0,
        )

    def _strided(self, mask: Tensor) -> tuple[Any, ...]:
        mask = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
        mask = mask.expand(self.sequences, self.heads, self.queries.width, self.keys.width)
        return mask, *mask.stride()[:3], column_stride(mask)

    def _check(self, options: Options) -> None:
        """What keeps the kernels in bounds. A traced program may be given any tensors."""
        q, k, v, slopes, sinks = self.q, self.k, self.v, options.slopes, options.sinks
        rows, _, kv_heads, dim = k.shape
        if not q.dtype == k.dtype == v.dtype or dim != q.shape[3] or k.shape[:3] != v.shape[:3]:
            raise ValueError("q, k and v do not agree in dtype, length, heads or head size")
        if kv_heads == 0 or self.heads % kv_heads:
            raise ValueError("q's heads must be a multiple of k's")
        if self.pages.table is None:
            totals = self.keys.starts
            if totals is not None and totals.shape[0] != self.sequences + 1:
                raise ValueError("seq_len_info_q and seq_len_info_kv differ in their sequences")
            for side, found in ((self.queries, q.shape[0]), (self.keys, rows)):
                if found != (1 if side.is_packed else self.sequences):
                    raise ValueError("the sequences do not match the rows of the batch")
        if slopes is not None and slopes.shape not in (
            (1, self.heads),
            (self.sequences, self.heads),
        ):
            raise ValueError("alibi_slopes must be (H,) or (B, H)")
        if sinks is not None and sinks.shape != (self.heads,):
            raise ValueError("sinks must be (H,)")
        if max(self.queries.width, self.keys.width) >= LONGEST:
            raise ValueError("q and k must have fewer than 2^30 tokens in a row")


def alignment(*tensors: Tensor) -> int:
    """The elements in 16 bytes, if those divide every row and every step between rows. Else 1."""
    unit, common = 16 // tensors[0].element_size(), 0
    for x in tensors:
        common = math.gcd(common, x.shape[-1], *x.stride()[:-1])
    if common % unit == 0:
        return unit
    for x in tensors:  # a dimension of size 1 may have any stride
        steps = (step for size, step in zip(x.shape[:-1], x.stride(), strict=False) if size > 1)
        if math.gcd(x.shape[-1], *steps) % unit:
            return 1
    return unit


def column_stride(x: Tensor) -> int:
    return x.stride(-1) if x.shape[-1] > 1 else 1


def with_adjacent_columns(x: Tensor) -> Tensor:
    return x if column_stride(x) == 1 else x.contiguous()


def _padded(dim: int) -> int:
    """A matrix product needs each side to be at least 16."""
    return max(16, 1 << (dim - 1).bit_length())
