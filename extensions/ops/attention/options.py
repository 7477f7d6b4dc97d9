"""Checks of the score options that `flash_attention` and `paged_attention` share."""

from typing import Annotated, Any

from torch import Tensor

from kernel_loader.extensions.core.arguments import (
    FLOAT_DTYPES,
    check_dtype,
    whole_number,
)
from kernel_loader.extensions.core.modes import wants_grad

Window = tuple[int, int]  # keys to the left and right; -1 is unbounded
FEW_KEYS = 256
MOST_SEQUENCES = 65535  # vendors' CUDA kernels make them a side of their grid


def attention_size(queries: int, keys: int) -> str:
    if queries <= 16:
        return "decode" if keys > FEW_KEYS else "tiny"
    return "long" if keys > FEW_KEYS else "short"


def check_heads(heads: int, kv_heads: int, kv_name: str) -> None:
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads, which is not a positive multiple of {kv_name}'s {kv_heads} heads"
        )


def score_features(
    batch: int,
    heads: int,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> list[str]:
    features = ["window"] * (window is not None) + ["softcap"] * (softcap is not None)
    if alibi_slopes is not None:
        check_dtype("alibi_slopes", alibi_slopes, FLOAT_DTYPES)
        if alibi_slopes.shape != ((heads,) if alibi_slopes.dim() == 1 else (batch, heads)):
            raise ValueError(
                f"alibi_slopes has shape {tuple(alibi_slopes.shape)}, "
                f"needs (H,) = ({heads},) or (B, H) = ({batch}, {heads})"
            )
        features += ["alibi", *["alibi_grad"] * wants_grad(alibi_slopes)]
    if sinks is not None:
        check_dtype("sinks", sinks, FLOAT_DTYPES)
        if sinks.shape != (heads,):
            raise ValueError(f"sinks has shape {tuple(sinks.shape)}, needs (H,) = ({heads},)")
        features.append("sinks")
    return features


def per_head_floats(
    slopes: Tensor | None, sinks: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """ALiBi slopes, as `(1 or B, H)`, and sinks, as kernels take them."""
    if slopes is not None:
        slopes = slopes.float().reshape(-1, slopes.shape[-1])
    return slopes, None if sinks is None else sinks.float()


def _window(name: str, window: Any) -> Window | None:
    if isinstance(window, int) and window == -1:
        return None
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"window must be a pair (left, right), not {type(window).__name__}")
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), not {len(window)} values")
    left, right = (-1 if side is None else whole_number("window", side) for side in window)
    if left < -1 or right < -1:
        raise ValueError(f"window is {tuple(window)}; each side must be at least 0, or -1 or None")
    # No sequence is this long, and backends hold the bounds in 32 bits.
    left, right = (left if left < 2**31 - 1 else -1), (right if right < 2**31 - 1 else -1)
    return None if left == -1 and right == -1 else (left, right)


AnyWindow = Annotated[tuple[int | None, int | None], _window]
