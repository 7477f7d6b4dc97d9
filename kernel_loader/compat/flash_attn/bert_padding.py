"""Between a padded batch and packed tokens, as in `flash_attn.bert_padding`."""

from torch import Tensor

from kernel_loader.extensions.flash_attention.seq_len_info import SeqLenInfo

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(tensor: Tensor, indices: Tensor, /) -> Tensor:
    """The rows of `tensor` at `indices`."""
    return tensor.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The kept tokens, their indices, `cu_seqlens`, the longest length, and the used lengths."""
    if attention_mask.shape != hidden_states.shape[:2]:
        shapes = f"{tuple(attention_mask.shape)}, needs (B, S) = {tuple(hidden_states.shape[:2])}"
        raise ValueError(f"attention_mask has shape {shapes}")
    kept = attention_mask if unused_mask is None else attention_mask.logical_or(unused_mask)
    info = SeqLenInfo.materialize(kept)
    assert info.indices is not None
    tokens = index_first_axis(hidden_states.flatten(0, 1), info.indices)
    used = attention_mask.count_nonzero(1).int()
    return tokens, info.indices, info.cu_seqlens, info.max_seqlen, used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Packed tokens as `(batch, seqlen, ...)`, with zeros for padding."""
    shape = hidden_states.shape[1:]
    padded = hidden_states.new_zeros(batch * seqlen, *shape)
    return padded.index_copy(0, indices.long(), hidden_states).view(batch, seqlen, *shape)
