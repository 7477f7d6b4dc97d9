"""ColossalAI's paged cache, in the terms of `kv_cache_write` and `paged_attention`."""

import torch
from torch import Tensor

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader.compat.colossalai._adapter import (
    check_shape,
    is_on_the_host,
    leading_rows,
    require,
)
from kernel_loader.compat.colossalai._fp8 import from_fp8, to_fp8
from kernel_loader.extensions.core.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_dtype,
    is_expanded,
)
from kernel_loader.extensions.core.autocast import without_autocast


class PagedCache:
    """Keys are `(blocks, Hkv, D / x, block_size, x)`, and values `(blocks, Hkv, block_size, D)`."""

    def __init__(self, keys: Tensor, values: Tensor, block_tables: Tensor) -> None:
        check_shape("value_cache", values, ("blocks", "Hkv", "block_size", "D"))
        self.blocks, self.heads, self.block_size, self.dim = values.shape
        check_shape("key_cache", keys, (self.blocks, self.heads, "D / x", self.block_size, "x"))
        if keys.shape[2] * keys.shape[4] != self.dim or 0 in values.shape:
            raise ValueError(
                f"key_cache has shape {tuple(keys.shape)} and value_cache {tuple(values.shape)}; "
                "they must have one head size, and not be empty"
            )
        check_dtype("key_cache", keys, (*FLOAT_DTYPES, torch.uint8))
        check_dtype("value_cache", values, (keys.dtype,))
        check_dtype("block_tables", block_tables, INDEX_DTYPES)
        check_shape("block_tables", block_tables, ("sequences", "blocks"))
        if block_tables.shape[1] == 0:
            raise ValueError("block_tables has no column")
        self.keys, self.values, self.tables = keys, values, block_tables
        self.is_fp8 = keys.dtype == torch.uint8

    def check_tokens(self, name: str, tokens: Tensor, shape: tuple[int | str, int | str]) -> None:
        """`shape` is the number of tokens and of heads."""
        check_shape(name, tokens, (*shape, self.dim))
        check_dtype(name, tokens, FLOAT_DTYPES if self.is_fp8 else (self.keys.dtype,))

    def check_writable(self, key: Tensor, value: Tensor) -> None:
        self.check_tokens("key", key, ("tokens", self.heads))
        self.check_tokens("value", value, (key.shape[0], self.heads))
        for name, cache in (("key_cache", self.keys), ("value_cache", self.values)):
            if is_expanded(cache) or not cache[0].is_contiguous():
                raise ValueError(f"{name} must be made of separate blocks, each contiguous")
        if self.is_fp8 and self.keys.shape[4] % 2:
            raise ValueError(f"key_cache has x = {self.keys.shape[4]}; in fp8, it must be even")

    def newest_slots(self, lengths: Tensor, tokens: int) -> Tensor:
        """Of the last token of each sequence."""
        leading_rows("block_tables", self.tables, tokens)
        lengths = checked_lengths("sequence_lengths", lengths, tokens, self._room(), "block_tables")
        return self._slots(torch.arange(tokens, device=lengths.device), lengths - 1)

    def prompt_slots(
        self, lengths: Tensor, cu_seqlens: Tensor, longest: int, tokens: int
    ) -> Tensor:
        batch = self.tables.shape[0]
        limit = "max_seq_len_in_batch" if longest < self._room() else "block_tables"
        most = min(longest, self._room())
        lengths = checked_lengths("sequence_lengths", lengths, batch, most, limit)
        starts = checked_lengths("cu_seqlens", cu_seqlens, batch, tokens, "key")
        if batch == 0:
            return lengths.new_full((tokens,), -1)
        require(
            starts + lengths <= torch.cat([starts[1:], starts.new_full((1,), tokens)]),
            "cu_seqlens must leave room in key for each of sequence_lengths, in order",
        )
        return self._slots(*locate_tokens(starts, lengths, tokens))

    def write(self, kv_cache_write: Kernel, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """The op takes two caches with as many heads, so each of ours goes as its two halves."""
        keys = self.keys.permute(0, 3, 1, 2, 4).flatten(2, 3)  # each run of x is a head
        for new, cache in ((key, keys), (value, self.values.transpose(1, 2))):
            new = new.reshape(new.shape[0], *cache.shape[2:])
            if self.is_fp8:  # the op copies bits, and takes only floats
                new, cache = to_fp8(new).contiguous().view(torch.half), cache.view(torch.half)
            heads = cache.shape[2]
            halves = (slice((heads + 1) // 2), slice(heads // 2, None))  # they may share a head
            parts = (tensor[..., half, :] for tensor in (new, cache) for half in halves)
            with without_autocast(new.device.type):
                kv_cache_write(*parts, slots, check_indices=False)

    def for_reading(
        self, lengths: Tensor, longest: int, tokens: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The caches, block table and lengths that `paged_attention` takes.

        It needs each key in one piece, so unless x is D the blocks in use are copied.
        """
        limit = "max_context_len" if longest < self._room() else "block_tables"
        lengths = checked_lengths(
            "context_lens", lengths, tokens, min(longest, self._room()), limit
        )
        width = max(-(-longest // self.block_size), 1)
        table = leading_rows("block_tables", self.tables, tokens)[:, :width]
        used = (
            torch.arange(table.shape[1], device=table.device) * self.block_size < lengths[:, None]
        )
        table = table.masked_fill(~used, 0)
        require(
            (table >= 0) & (table < self.blocks),
            "block_tables names a block that the cache does not have, within context_lens",
        )
        keys, values = self.keys.transpose(2, 3), self.values
        if self.is_fp8 or keys.shape[3] > 1:
            if is_on_the_host(table):
                blocks = table[used]
            else:  # to count them would be to wait for the device
                blocks, used = table.flatten(), torch.ones_like(used)
            if blocks.shape[0] < self.blocks:
                keys, values = keys.index_select(0, blocks), values.index_select(0, blocks)
                table = used.flatten().cumsum(0).view(table.shape) - 1
        keys = keys.flatten(3)
        if self.is_fp8:
            keys, values = from_fp8(keys).to(dtype), from_fp8(values).to(dtype)
        return keys.transpose(1, 2), values.transpose(1, 2), table, lengths

    def _room(self) -> int:
        return self.tables.shape[1] * self.block_size

    def _slots(self, sequences: Tensor, positions: Tensor) -> Tensor:
        """-1, which is not written, for a negative position or block."""
        blocks = self.tables[sequences, positions.clamp(min=0) // self.block_size].long()
        blocks = blocks.masked_fill(positions < 0, -1)
        require(blocks < self.blocks, "block_tables names a block that the cache does not have")
        return (blocks * self.block_size + positions % self.block_size).masked_fill(blocks < 0, -1)


def checked_lengths(name: str, lengths: Tensor, count: int, most: int, limit: str) -> Tensor:
    """The first `count`, as int64. `limit` names the argument that allows only `most`."""
    check_dtype(name, lengths, INDEX_DTYPES)
    check_shape(name, lengths, ("sequences",))
    lengths = leading_rows(name, lengths, count).long()
    message = f"{name} must be from 0 to {most}, which is all that {limit} allows"
    require((lengths >= 0) & (lengths <= most), message)
    return lengths


def locate_tokens(starts: Tensor, lengths: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position there: negative if it belongs to none."""
    places = torch.arange(tokens, device=starts.device)
    sequences = (torch.searchsorted(starts.contiguous(), places, right=True) - 1).clamp(min=0)
    positions = places - starts[sequences]
    return sequences, positions.masked_fill(positions >= lengths[sequences], -1)
