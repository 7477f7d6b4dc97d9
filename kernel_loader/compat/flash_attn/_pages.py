"""Reading a paged cache, `(blocks, block_size, Hkv, D)`, through a table of its blocks."""

import torch
from torch import Tensor

from kernel_loader.compat._arguments import check_tensors
from kernel_loader.extensions.core.arguments import INDEX_DTYPES, check_dtype
from kernel_loader.extensions.core.waiting import check_without_waiting


def check_table(name: str, table: Tensor, cache: Tensor, sequences: int) -> int:
    """Returns how many tokens each sequence has room for."""
    check_tensors(("the cache", name), cache, table)
    check_dtype(name, table, INDEX_DTYPES)
    if cache.dim() != 4:
        shape = tuple(cache.shape)
        raise ValueError(f"with {name}, a cache is (blocks, block_size, Hkv, D), not {shape}")
    if table.dim() != 2 or table.shape[0] != sequences:
        shape = tuple(table.shape)
        raise ValueError(f"{name} has shape {shape}, needs a row for each of {sequences} sequences")
    return table.shape[1] * cache.shape[1]


def used_blocks(name: str, table: Tensor, cache: Tensor, lengths: Tensor) -> Tensor:
    """The table, with 0 for the entries that no sequence reaches: those may hold anything."""
    starts = torch.arange(table.shape[1], device=table.device) * cache.shape[1]
    table = table * (starts < lengths[:, None])
    exists = (table >= 0) & (table < cache.shape[0])
    check_without_waiting(exists, f"{name} has an index outside the cache")
    return table * exists


def gather_pages(cache: Tensor, table: Tensor, length: int) -> Tensor:
    """A copy of the first `length` tokens of each sequence, as `(B, length, Hkv, D)`."""
    positions = torch.arange(length, device=cache.device)
    return cache[table[:, positions // cache.shape[1]], positions % cache.shape[1]]


def slots_at(positions: Tensor, table: Tensor, block_size: int) -> Tensor:
    """Where each sequence's int64 `positions` are among all the cache's tokens."""
    blocks = table.gather(1, positions // block_size)
    return torch.add(positions % block_size, blocks, alpha=block_size)


def sequences_and_positions(totals: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Of each packed token. One past the last total counts as the first of the first sequence."""
    at = torch.arange(tokens, device=totals.device)
    totals = totals.long().contiguous()
    spare = at >= totals[-1]
    sequences = torch.searchsorted(totals[1:], at, right=True).masked_fill(spare, 0)
    return sequences, (at - totals[sequences]).masked_fill(spare, 0)
