"""The random shapes of sweep.py. Each gives our op's arguments, and torch's call on the same."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from kernel_loader._cli import _options
from kernel_loader.extensions.core.checking.case import Draw

Calls = tuple[tuple[torch.Tensor, ...], dict[str, Any], Callable[[], torch.Tensor]]

LONGEST = 8192
MOST_FLOPS, MOST_ELEMENTS = 5e9, 1 << 24  # in one shape, so that a sweep takes minutes
USUAL_HEAD_SIZES = (16, 32, 40, 64, 80, 96, 128, 256, 512)


def between(rng: random.Random, low: int, high: int) -> int:
    """Evenly on a log scale, and a little beyond it, so that both ends come up."""
    drawn = round(2 ** rng.uniform(math.log2(low) - 0.2, math.log2(high) + 0.2))
    return min(max(drawn, low), high)


class Attention(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool
    dtype: str
    heads_first: bool  # in memory

    TITLE, RIVAL, MOST_SECONDS_BEHIND = "B H/Hkv SqxSk D", "SDPA", 10e-6

    @classmethod
    def drawn(cls, rng: random.Random) -> "Attention | None":
        keys, kv_heads = between(rng, 1, LONGEST), between(rng, 1, 12)
        queries = rng.choice([keys, keys, between(rng, 1, 16), between(rng, 1, LONGEST)])
        batch, heads = between(rng, 1, 16), kv_heads * rng.choice([1, 1, 1, 2, 4, 7])
        dim = rng.choice([rng.choice(USUAL_HEAD_SIZES), between(rng, 16, 512)])
        if 4 * batch * heads * queries * keys * dim > MOST_FLOPS:
            batch = heads = kv_heads = 1  # keeps long shapes in the draw
        causal = queries == keys and rng.random() < 0.5  # SDPA aligns other shapes differently
        dtype, heads_first = rng.choice(_options.DTYPES), rng.random() < 0.5
        elements = batch * dim * (heads * queries + kv_heads * keys)
        if 4 * queries * keys * dim > MOST_FLOPS or elements > MOST_ELEMENTS:
            return None
        return cls(batch, queries, keys, heads, kv_heads, dim, causal, dtype, heads_first)

    def calls(self) -> Calls:
        draw = Draw(0, getattr(torch, self.dtype))

        def tensor(length: int, heads: int) -> torch.Tensor:
            if self.heads_first:
                return draw(self.batch, heads, length, self.dim).transpose(1, 2)
            return draw(self.batch, length, heads, self.dim)

        qkv = (tensor(self.queries, self.heads), *(tensor(self.keys, self.kv_heads) for _ in "kv"))
        sdpa = functools.partial(
            F.scaled_dot_product_attention,
            *(x.transpose(1, 2) for x in qkv),
            is_causal=self.causal,
            enable_gqa=self.heads != self.kv_heads,
        )
        return qkv, {"causal": self.causal}, sdpa

    def as_ours(self, theirs: torch.Tensor) -> torch.Tensor:
        return theirs.transpose(1, 2)

    def __str__(self) -> str:
        sizes = f"{self.batch} {self.heads}/{self.kv_heads} {self.queries}x{self.keys} {self.dim}"
        layout = "BHSD" if self.heads_first else "BSHD"
        return f"{sizes} {self.dtype} {layout}{' causal' * self.causal}"


class Linear(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    bias: bool
    transposed: bool  # the weight, in memory
    dtype: str

    TITLE, RIVAL, MOST_SECONDS_BEHIND = "rows x inputs x outputs", "F.linear", 2e-6

    @classmethod
    def drawn(cls, rng: random.Random) -> "Linear | None":
        widths = (between(rng, 1, LONGEST) for _ in range(2))
        inputs, outputs = (rng.choice([n, -(-n // 32) * 32]) for n in widths)
        rows, bias, transposed = between(rng, 1, 4096), rng.random() < 0.5, rng.random() < 0.25
        shape = cls(rows, inputs, outputs, bias, transposed, rng.choice(_options.DTYPES))
        # torch's half products are a hundred times slower on some CPUs.
        return shape if rows * inputs * outputs <= MOST_FLOPS / 10 else None

    def calls(self) -> Calls:
        draw, sizes = Draw(0, getattr(torch, self.dtype)), (self.outputs, self.inputs)
        weight = draw(*sizes[::-1]).t() if self.transposed else draw(*sizes)
        args = (draw(self.rows, self.inputs), weight, *[draw(self.outputs)] * self.bias)
        return args, {}, functools.partial(F.linear, *args)

    def as_ours(self, theirs: torch.Tensor) -> torch.Tensor:
        return theirs

    def __str__(self) -> str:
        notes = " bias" * self.bias + " transposed" * self.transposed
        return f"{self.rows}x{self.inputs}x{self.outputs} {self.dtype}{notes}"


Shape = Attention | Linear
KINDS: dict[str, type[Shape]] = {"flash_attention": Attention, "linear": Linear}
