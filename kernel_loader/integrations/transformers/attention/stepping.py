"""Attention in a step that is recorded for every length, which the model's code must never see.

That code gets stand-ins for keys, values and masks. Nothing is written in them, so a recording that
reads one is refused. They only lead back to what the step really has.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from kernel_loader._dispatch.ops import kernel
from kernel_loader._replay.tape import NotReplayableError
from kernel_loader.extensions.core.torch_private import base_of, without_dispatch_modes
from kernel_loader.extensions.core.waiting import is_on_host
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo

MEANING = "_kernel_loader_stands_for"  # the attribute of a stand-in


class Tokens(NamedTuple):
    """What one layer's queries attend to, on a CPU."""

    keys: Tensor  # (B, capacity, H, D)
    values: Tensor
    lengths: tuple[SeqLenInfo, SeqLenInfo]  # of the queries, and of the keys
    padding: Tensor | None  # (B, 1, 1, capacity)
    slots: Tensor  # of the new tokens

    @staticmethod
    def numbers(
        batch: int, capacity: int, visible: int, length: int, queries: int, added: int
    ) -> list[Tensor]:
        """The length and the slots to write; and the totals of queries and of keys."""
        rows = range(batch + 1)
        slots = [row * capacity + visible + i for row in rows[:-1] for i in range(added)]
        totals = [row * each for each in (queries, visible + added) for row in rows]
        return [torch.tensor([length, *slots]), torch.tensor(totals, dtype=torch.int32)]

    @staticmethod
    def of(
        positions: Tensor,
        totals: Tensor,
        longest: tuple[int, int],
        padding: Tensor | None,
        keys: Tensor,
        values: Tensor,
    ) -> "Tokens":
        of_queries, of_keys = map(SeqLenInfo._unread, totals.chunk(2), longest)
        padding = None if padding is None else padding[:, None, None]
        return Tokens(keys, values, (of_queries, of_keys), padding, positions[1:])

    def write(self, keys: Tensor, values: Tensor) -> None:
        kernel("kv_cache_write")(keys, values, self.keys, self.values, self.slots)


class Mask(NamedTuple):
    causal: bool
    window: tuple[int, int] | None
    is_padded: bool


def standing_for(meaning: Any, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
    with torch.inference_mode(False):  # so that a view of it knows its base
        stand_in = torch.empty(shape, dtype=dtype, device=device)
        if not is_on_host(stand_in):  # where a wild index ends the process
            with without_dispatch_modes():
                stand_in.zero_()
    setattr(stand_in, MEANING, meaning)
    return stand_in


def is_of_a_step(given: dict[str, Any]) -> bool:
    return hasattr(given.get("q_offset"), MEANING) or _is_padding(given.get("attention_mask"))


def _is_padding(mask: Any) -> bool:
    """Some models view it in the shape that it has."""
    base = base_of(mask) if type(mask) is Tensor else None
    return base is not None and hasattr(base, MEANING) and base.shape == mask.shape


def step_mask(given: dict[str, Any], window: tuple[int, int] | None, is_known: bool) -> Tensor:
    """One that we do not know is refused where it is used. Some models make one for no layer."""
    padding = given.get("attention_mask")
    is_known = is_known and (padding is None or _is_padding(padding))
    causal = given.get("mask_function") is not masking_utils.bidirectional_mask_function
    shape = given["batch_size"], 1, given["q_length"], given["kv_length"]
    meaning = Mask(causal, window, padding is not None) if is_known else None
    return standing_for(meaning, shape, torch.bool, given.get("device", "cpu"))


def stepped(
    key: Tensor, value: Tensor, mask: Tensor | None, queries: int, is_causal: bool
) -> tuple[Any, Mask]:
    """`Tokens` on a CPU, and `Slots` on a GPU."""
    tokens = getattr(key, MEANING)
    meaning, of_values = getattr(mask, MEANING, None), getattr(value, MEANING, ())
    if of_values is not tokens:
        raise NotReplayableError("it changes the values that it takes from its cache")
    if mask is None and (queries == 1 or not is_causal):
        return tokens, Mask(False, None, False)
    if not isinstance(meaning, Mask):
        raise NotReplayableError("its attention mask is of a kind that we do not know")
    return tokens, meaning
