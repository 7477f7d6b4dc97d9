"""How llama.cpp's converter changes tensors, undone. Each function amends those that it knows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernel_loader.integrations.transformers.gguf.source import Source

Layout = Callable[[Source, Any], None]  # the second is the model's config


def paired_heads(source: Source, config: Any) -> None:
    """Files interleave the halves of each head of q and k."""
    if source.kind in ("attn_q", "attn_k"):
        source.reorder(_transposed(source.row_count, config.head_dim // 2, 2))


def offset_norms(source: Source, config: Any) -> None:
    """These models add 1 to a norm's weight, and files hold the sum."""
    if source.kind.endswith("_norm") and source.kind != "ssm_norm":
        source.convert = lambda weight: weight - 1


def decay_rates(source: Source, config: Any) -> None:
    """Files hold A, and models the logarithm of -A."""
    if source.kind == "ssm_a":
        source.convert = _log_of_negative


def interleaved_gates(source: Source, config: Any) -> None:
    """In gpt-oss, each gate lies beside the output that it scales."""
    if source.kind == "ffn_gate_up_exps":
        source.reorder(_transposed(source.row_count, 2, source.row_count // 2))


def grouped_projections(source: Source, config: Any) -> None:
    """Qwen3-Next keeps together the q, k, v and z of each key head. Later files sort them."""
    if source.kind == "ssm_in" and len(source.parts) > 1:
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = source.row_count // 2 - keys
        runs = torch.arange(source.row_count).split([keys, keys, values, values])
        by_head = [run.view(config.linear_num_key_heads, -1) for run in runs]
        source.reorder(torch.cat(by_head, 1).flatten())


def tiled_values(source: Source, config: Any) -> None:
    """Qwen3.5 keeps together the value heads of each key head. Files deal them out in turn."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if keys == values:
        return
    width = config.linear_value_head_dim
    order = _transposed(values * width, values // keys, keys, width)
    if source.kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        source.reorder(_transposed(values, values // keys, keys))
    elif source.kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):  # the values are the last rows
        before = source.row_count - len(order)
        source.reorder(torch.cat([torch.arange(before), before + order]))
    elif source.kind == "ssm_out":
        source.columns = order


def _transposed(count: int, rows: int, columns: int, run: int = 1) -> Tensor:
    """The order that transposes each grid of that size, whose cells are `run` places long."""
    return torch.arange(count).view(-1, rows, columns, run).transpose(1, 2).flatten()


def _log_of_negative(rates: Tensor) -> Tensor:
    if (rates > 0).any():
        raise ValueError("has a positive value")
    return rates.neg().clamp(min=torch.finfo(rates.dtype).tiny).log()
