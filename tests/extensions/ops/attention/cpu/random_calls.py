"""Calls whose shapes, memory layouts and options all follow from one seed."""

import random

import torch

from kernel_loader import SeqLenInfo
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw

_TILE_EDGES = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_HEAD_SIZES = (1, 2, 3, 7, 8, 15, 16, 17, 24, 31, 32, 33, 40, 64, 65, 80, 128, 130)


class RandomCall:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtype = self.random.choice(KERNEL_DTYPES)
        self.draw = Draw(seed, getattr(torch, self.dtype))
        self.batch = self.random.choice((1, 1, 2, 3))
        self.kv_heads = self.random.choice((1, 1, 2, 3))
        self.heads = self.kv_heads * self.random.choice((1, 1, 2, 3, 5))
        self.dim = self.head_size()
        self.value_dim = self.head_size() if self.chance(0.3) else self.dim

    def chance(self, probability):
        return self.random.random() < probability

    def head_size(self):
        wide = self.heads * self.batch < 4 and self.chance(0.1)
        return self.random.randint(131, 512) if wide else self.random.choice(_HEAD_SIZES)

    def length(self):
        if self.chance(0.4):
            return self.random.choice(_TILE_EDGES) + self.random.randint(-1, 1)
        return self.random.randint(0, self.random.choice((5, 40, 150)))

    def scattered(self, tensor):
        """The same values in another order, with gaps of NaN, at any address."""
        if self.chance(0.4) or not tensor.numel():
            return tensor
        order = list(reversed(range(tensor.dim())))
        kept = self.random.randint(0, 1)  # the innermost dimension often stays innermost
        order[kept:] = self.random.sample(order[kept:], len(order[kept:]))
        strides, span = [0] * tensor.dim(), self.random.choice((1, 1, 1, 2))
        for dim in order:
            strides[dim] = span
            span = span * tensor.shape[dim] + self.random.choice((0, 0, 1, 5))
        skipped = self.random.randrange(64 // tensor.itemsize) * tensor.itemsize
        skipped += self.chance(0.2)  # not even aligned to an element, as in a mapped file
        memory = bytearray(b"\1" if tensor.dtype == torch.bool else b"\xff")
        memory *= skipped + span * tensor.itemsize
        flat = torch.frombuffer(memory, dtype=tensor.dtype, count=span, offset=skipped)
        return flat.as_strided(tensor.shape, strides).copy_(tensor)

    def values(self, *shape):
        stored = [1 if self.chance(0.03) else size for size in shape]
        return self.scattered(self.draw(*stored)).expand(shape)

    def score_options(self, batch, keys):
        pick = self.random.choice
        sides = (None, -1, 0, 1, self.length(), self.random.randint(0, keys))
        wide = pick((torch.float32, None))
        slopes = pick([(self.heads,), (batch, self.heads)])
        options = {
            "scale": pick((0.0, -1.0, 0.5, 2.0)) * self.dim**-0.5,
            "window": (pick(sides), pick(sides)),
            "softcap": pick((0.0, 0.5, 5.0, 50.0)),
            "alibi_slopes": self.scattered(self.draw(*slopes, std=0.1, dtype=wide).abs()),
            "sinks": self.scattered(self.draw(self.heads, std=2.0, dtype=wide)),
        }
        return {name: value for name, value in options.items() if self.chance(0.25)}

    def mask(self, queries, keys):
        full = (self.batch, self.heads, queries, keys)
        shape = [size if self.chance(p) else 1 for size, p in zip(full, (0.5, 0.4, 0.6, 0.9))]  # noqa: B905
        shape = shape[self.random.choice((0, 0, 0, 1, 2, 3)) :]
        seen = self.draw.bools(*shape, true=self.random.choice((0.05, 0.7, 1.0)))
        for dim in range(max(len(shape) - 2, 0), len(shape)):  # whole blocks that can be skipped
            if shape[dim] > 1 and self.chance(0.5):
                start, end = sorted(self.random.randint(0, shape[dim]) for _ in range(2))
                seen.narrow(dim, *self.random.choice([(start, end - start), (0, end)])).fill_(False)
        if self.chance(0.5):
            return self.scattered(seen)
        dtype, std = self.random.choice((torch.float32, None)), self.random.choice((0.0, 1.0))
        return self.scattered(
            self.draw(*shape, std=std, dtype=dtype).masked_fill(~seen, -torch.inf)
        )

    def padding(self, width):
        lengths = [self.random.randint(0, width) for _ in range(self.batch)]
        kind = self.random.choice(("right", "left", "holes"))
        real = torch.arange(width) < torch.tensor(lengths)[:, None]
        if kind == "right":
            return SeqLenInfo.from_lengths(lengths), real
        real = real.flip(1) if kind == "left" else self.draw.bools(self.batch, width)
        return SeqLenInfo.materialize(real), real

    def flash_attention(self):
        """The arguments, and the names of those to differentiate."""
        decode = self.chance(0.3)
        queries = self.random.choice((1, 1, 1, 2, 3, 7, 16, 17)) if decode else self.length()
        keys = self.length() + (self.random.choice((0, 300, 1100)) if decode else 0)
        keys = queries if not decode and self.chance(0.3) else keys
        kind = self.random.choice(("dense", "dense", "dense", "packed", "padded"))
        call, q_rows, kv_rows = {}, (self.batch, queries), (self.batch, keys)
        if kind == "packed":
            for name, most in (("seq_len_info_q", queries), ("seq_len_info_kv", keys)):
                lengths = [self.random.randint(0, most) for _ in range(self.batch - 1)] + [most]
                call[name] = SeqLenInfo.from_lengths(self.random.sample(lengths, self.batch))
            q_rows, kv_rows = ((sum(info.seqlens),) for info in call.values())
        call["q"] = self.values(*q_rows, self.heads, self.dim)
        call["k"] = self.values(*kv_rows, self.kv_heads, self.dim)
        call["v"] = self.values(*kv_rows, self.kv_heads, self.value_dim)
        if kind == "padded":
            sides = (("seq_len_info_kv", keys, "kv"), ("seq_len_info_q", queries, "q"))
            for name, width, tensors in sides[: self.random.randint(1, 2)]:
                call[name], real = self.padding(width)
                for tensor in tensors:
                    poisoned = call[tensor].masked_fill(~real[:, :, None, None], torch.nan)
                    call[tensor] = self.scattered(poisoned)
        if kind != "packed" and self.chance(0.5):
            call["attn_mask"] = self.mask(queries, keys)
        call |= self.score_options(self.batch, keys)
        call |= {"causal": self.chance(0.5), "return_lse": self.chance(0.3)}
        floats = [n for n in ("q", "k", "v", "attn_mask", "sinks") if n in call]
        floats = [n for n in floats if call[n].is_floating_point() and self.chance(0.8)]
        return call, floats if self.chance(0.3 if decode else 0.7) else []

    def paged_attention(self):
        queries = self.random.choice((1, 1, 1, 2, 5, 16, 17, 70))
        block = self.random.choice((1, 3, 4, 16, 16, 17, 64, 256))
        extra = (self.length() + self.random.choice((0, 0, 700)) for _ in range(self.batch))
        lengths = [queries + count for count in extra]
        width = -(-max(lengths) // block) + self.random.randint(0, 2)
        pages = self.random.sample(range(self.batch * width + 1), self.batch * width)
        table = torch.tensor(pages).view(self.batch, width)
        used = torch.zeros(len(pages) + 1, block, 1, 1, dtype=torch.bool)
        for row, length in zip(table, lengths, strict=True):
            used[row] = (torch.arange(width * block) < length).view(width, block, 1, 1)
            row[-(-length // block) :] = self.random.choice((-1, 0, 2**30))  # never read
        index = self.random.choice((torch.int32, torch.int64))
        call = {
            "q": self.values(self.batch, queries, self.heads, self.dim),
            "block_table": self.scattered(table.to(index)),
            "seq_lens": self.scattered(torch.tensor(lengths, dtype=index)),
        }
        for name in ("k_cache", "v_cache"):
            cache = self.draw(len(used), block, self.kv_heads, self.dim)
            call[name] = self.scattered(cache.masked_fill(~used, torch.nan))
        return call | self.score_options(self.batch, max(lengths))

    def kv_cache_write(self):
        blocks, block = self.random.randint(1, 9), self.random.choice((1, 3, 16))
        slots = self.random.sample(range(blocks * block), self.random.randint(0, blocks * block))
        slots = [-1 if self.chance(0.2) else slot for slot in slots]
        index = self.random.choice((torch.int32, torch.int64))
        call = {"slots": self.scattered(torch.tensor(slots, dtype=index))}
        for name in "kv":
            call[name] = self.values(len(slots), self.kv_heads, self.dim)
            call[f"{name}_cache"] = self.scattered(
                self.draw(blocks, block, self.kv_heads, self.dim)
            )
        return call


def describe(arguments):
    def text(value):
        if isinstance(value, torch.Tensor):
            return f"{tuple(value.shape)} {value.dtype}, strides {value.stride()}"
        return f"lengths {value.seqlens}" if isinstance(value, SeqLenInfo) else value

    return "\n".join(f"{name}: {text(value)}" for name, value in arguments.items())
