"""Checks of the score options that `flash_attention` and `paged_attention` share."""

from typing import Any

from torch import Tensor

from kernel_loader.extensions.arguments import (
    FLOAT_DTYPES,
    check_dtype,
    finite_number,
    whole_number,
)

Window = tuple[int, int]  # keys to the left and right; -1 is unbounded


def check_heads(heads: int, kv_heads: int, kv_name: str) -> None:
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads, which is not a positive multiple of {kv_name}'s {kv_heads} heads"
        )


def add_score_options(
    options: dict[str, Any],
    features: list[str],
    batch: int,
    heads: int,
    window: Any,
    softcap: Any,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> None:
    """Check each, and record it in `options` and `features` unless it is off."""
    if window is not None and (window := _window(window)) != (-1, -1):
        options["window"] = window
        features.append("window")
    if softcap is not None and (softcap := finite_number("softcap", softcap)) != 0:
        if not 1e-30 <= softcap <= 1e30:  # beyond these, score / softcap leaves float32's range
            raise ValueError(
                f"softcap is {softcap}; it must be positive, from 1e-30 to 1e30, or 0 for none"
            )
        options["softcap"] = softcap
        features.append("softcap")
    if alibi_slopes is not None:
        check_dtype("alibi_slopes", alibi_slopes, FLOAT_DTYPES)
        if alibi_slopes.shape != ((heads,) if alibi_slopes.dim() == 1 else (batch, heads)):
            raise ValueError(
                f"alibi_slopes has shape {tuple(alibi_slopes.shape)}, "
                f"needs (H,) = ({heads},) or (B, H) = ({batch}, {heads})"
            )
        options["alibi_slopes"] = alibi_slopes
        features.append("alibi")
        if alibi_slopes.requires_grad and "backward" in features:
            features.append("alibi_grad")
    if sinks is not None:
        check_dtype("sinks", sinks, FLOAT_DTYPES)
        if sinks.shape != (heads,):
            raise ValueError(f"sinks has shape {tuple(sinks.shape)}, needs (H,) = ({heads},)")
        options["sinks"] = sinks
        features.append("sinks")


def _window(window: Any) -> Window:
    if isinstance(window, int) and window == -1:
        return -1, -1
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"window must be a pair (left, right), not {type(window).__name__}")
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), not {len(window)} values")
    left, right = (-1 if side is None else whole_number("window", side) for side in window)
    if left < -1 or right < -1:
        raise ValueError(f"window is {tuple(window)}; each side must be at least 0, or -1 or None")
    # No sequence is this long, and backends hold the bounds in 32 bits.
    return (left if left < 2**31 - 1 else -1), (right if right < 2**31 - 1 else -1)
