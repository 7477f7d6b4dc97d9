"""Between a padded batch and packed tokens, as in `flash_attn.bert_padding`."""

import torch
from torch import Tensor

from kernel_loader.extensions.core.modes import refuse_host_read
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(tensor: Tensor, indices: Tensor, /) -> Tensor:
    """The rows of `tensor` at `indices`."""
    return tensor.index_select(0, indices)


def index_first_axis_residual(tensor: Tensor, indices: Tensor, /) -> tuple[Tensor, Tensor]:
    """Those rows, and the tensor itself."""
    return tensor[indices], tensor


def index_put_first_axis(rows: Tensor, indices: Tensor, count: int, /) -> Tensor:
    """`count` rows, with these at `indices` and zeros elsewhere."""
    return rows.new_zeros(count, *rows.shape[1:]).index_copy(0, indices.long(), rows)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The kept tokens, their indices, `cu_seqlens`, the longest length, and the used lengths."""
    _check_mask("attention_mask", attention_mask, hidden_states)
    kept = attention_mask if unused_mask is None else attention_mask.logical_or(unused_mask)
    info = SeqLenInfo.materialize(kept)
    assert info.indices is not None
    tokens = index_first_axis(hidden_states.flatten(0, 1), info.indices)
    used = attention_mask.count_nonzero(1).int()
    return tokens, info.indices, info.cu_seqlens, info.max_seqlen, used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, for rows that each list the lengths of their sequences, and then zeros."""
    lengths = attention_mask_in_length
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    refuse_host_read("attention_mask_in_length", lengths)
    width, filled = lengths.shape[1], lengths.sum(1, keepdim=True)
    if ((lengths < 0) | (filled > width)).any():
        raise ValueError(
            f"attention_mask_in_length has a negative length, or a row of over {width} tokens"
        )
    info = SeqLenInfo.from_lengths(lengths[lengths != 0].long())
    indices = (torch.arange(width, device=lengths.device) < filled).flatten().nonzero()[:, 0]
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, info.cu_seqlens, info.max_seqlen


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Packed tokens as `(batch, seqlen, ...)`, with zeros for padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *hidden_states.shape[1:])


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.shape != hidden_states.shape[:2]:
        shapes = f"{tuple(mask.shape)}, needs (B, S) = {tuple(hidden_states.shape[:2])}"
        raise ValueError(f"{name} has shape {shapes}")
