"""The sizes to which a GPU's calls are padded, so that they share graphs."""

from torch import Tensor, constant_pad_nd

_FREE_TOKENS = 512  # up to these, a pass takes about as long as reading its weights
_LEAST_LENGTH = 16
_STEPS = 4  # from one power of two to the next, for larger calls


def rows_for(batch: int) -> int:
    """For a decoding step."""
    return _doubled(batch) if batch <= 16 else _stepped(batch)


def sizes_for(batch: int, length: int) -> tuple[int, int]:
    rows, width = _doubled(batch), max(_doubled(length), _LEAST_LENGTH)
    if rows * width <= _FREE_TOKENS:
        return rows, width
    return _stepped(batch), max(_stepped(length), _LEAST_LENGTH)


def padded(tokens: Tensor, rows: int, width: int, value: int = 0) -> Tensor:
    """In its last two dimensions, and with the same strides for every size that it had."""
    below, after = rows - tokens.shape[-2], width - tokens.shape[-1]
    tokens = constant_pad_nd(tokens, (0, after, 0, below), value) if below or after else tokens
    # A dimension of size 1 may have any stride.
    return tokens.contiguous().view(-1).view(tokens.shape)


def _doubled(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _stepped(size: int) -> int:
    step = max(_doubled(size) // (2 * _STEPS), 1)
    return -(-size // step) * step
