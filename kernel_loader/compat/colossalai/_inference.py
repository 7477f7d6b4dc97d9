"""The module of `InferenceOpsLoader`. Tokens are packed, as `(tokens, heads, D)`."""

import functools

import torch
from torch import Tensor

from kernel_loader.compat._arguments import check_tensors
from kernel_loader.compat.colossalai._adapter import (
    Adapter,
    as_float,
    as_size,
    as_switch,
    check_shape,
    check_writable,
    leading_rows,
    require,
)
from kernel_loader.compat.colossalai._fp8 import from_fp8, to_fp8
from kernel_loader.compat.colossalai._kv_cache import PagedCache, checked_lengths, locate_tokens
from kernel_loader.extensions.core.arguments import FLOAT_DTYPES, check_dtype
from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.core.torch_private import base_of, is_in_autograd_function

_WRITING = ("key", "value", "key_cache", "value_cache", "sequence_lengths", "block_tables")


class InferenceOps(Adapter):
    @torch.no_grad()
    def decode_kv_cache_memcpy(
        self,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        sequence_lengths: Tensor,
        block_tables: Tensor,
        /,
    ) -> None:
        """Store one token for each sequence, whose length includes it."""
        check_tensors(_WRITING, key, value, key_cache, value_cache, sequence_lengths, block_tables)
        cache = PagedCache(key_cache, value_cache, block_tables)
        cache.check_writable(key, value)
        slots = cache.newest_slots(sequence_lengths, key.shape[0])
        cache.write(self._kernel("kv_cache_write"), key, value, slots)

    @torch.no_grad()
    def context_kv_cache_memcpy(
        self,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        sequence_lengths: Tensor,
        cu_seqlens: Tensor,
        block_tables: Tensor,
        max_seq_len_in_batch: int,
        /,
    ) -> None:
        """Store whole prompts, each of which starts in `key` at its entry of `cu_seqlens`."""
        tensors = (key, value, key_cache, value_cache, sequence_lengths, block_tables, cu_seqlens)
        check_tensors((*_WRITING, "cu_seqlens"), *tensors)
        longest = as_size("max_seq_len_in_batch", max_seq_len_in_batch)
        cache = PagedCache(key_cache, value_cache, block_tables)
        cache.check_writable(key, value)
        slots = cache.prompt_slots(sequence_lengths, cu_seqlens, longest, key.shape[0])
        cache.write(self._kernel("kv_cache_write"), key, value, slots)

    @torch.no_grad()
    def rotary_embedding(
        self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, high_precision: bool, /
    ) -> None:
        """Rotate `query` and `key` in place."""
        _check_outputs(query=query, key=key)
        rotated_query, rotated_key = self._rotated(query, key, cos, sin, high_precision)
        query.copy_(rotated_query)
        key.copy_(rotated_key)

    @torch.no_grad()
    def rotary_embedding_and_cache_copy(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cos: Tensor,
        sin: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        sequence_lengths: Tensor,
        block_tables: Tensor,
        high_precision: bool,
        /,
    ) -> None:
        """Rotate `query` in place, and store the rotated key. `key` itself stays as it is."""
        _check_outputs(query=query)
        rotated_query, key = self._rotated(query, key, cos, sin, high_precision)
        self.decode_kv_cache_memcpy(
            key, value, key_cache, value_cache, sequence_lengths, block_tables
        )
        query.copy_(rotated_query)

    @torch.no_grad()
    def silu_and_mul(self, gate_and_up: Tensor, /) -> Tensor:
        """The halves lie along the first dimension, which is dropped if its size is 2."""
        check_tensors(("gate_and_up",), gate_and_up)
        if gate_and_up.dim() == 0 or gate_and_up.shape[0] % 2:
            shape = tuple(gate_and_up.shape)
            raise ValueError(f"gate_and_up has shape {shape}; its first size must be even")
        half = gate_and_up.shape[0] // 2
        out: Tensor = self._kernel("silu_and_mul")(gate_and_up[:half], gate_and_up[half:])
        return out.squeeze(0)

    @torch.no_grad()
    def rms_layernorm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float, /) -> None:
        check_tensors(("out", "x", "weight"), out, x, weight)
        _check_outputs(out=out)
        check_shape("out", out, x.shape)
        out.copy_(self._kernel("rms_norm")(x, weight, as_float("eps", eps)))

    @torch.no_grad()
    def fused_add_rms_layernorm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, /
    ) -> None:
        """`residual` becomes the sum of the two, and `x` that sum normalized."""
        _check_outputs(x=x, residual=residual)
        normed, total = self._kernel("add_rms_norm")(x, residual, weight, as_float("eps", eps))
        residual.copy_(total)
        x.copy_(normed)

    @torch.no_grad()
    def get_cos_and_sin(
        self,
        cos_cache: Tensor,
        sin_cache: Tensor,
        cos: Tensor,
        sin: Tensor,
        sequence_lengths: Tensor,
        max_seq_len_in_batch: int,
        is_prompts: bool,
        /,
    ) -> None:
        """Fill `cos` and `sin` for every token of the prompts, or for each sequence's last."""
        names = ("cos_cache", "sin_cache", "cos", "sin", "sequence_lengths")
        check_tensors(names, cos_cache, sin_cache, cos, sin, sequence_lengths)
        _check_outputs(cos=cos, sin=sin)
        check_shape("cos_cache", cos_cache, ("positions", "width"))
        check_shape("sin_cache", sin_cache, cos_cache.shape)
        check_shape("cos", cos, ("tokens", cos_cache.shape[1]))
        check_shape("sin", sin, cos.shape)
        for name, tensor in (("cos_cache", cos_cache), ("sin_cache", sin_cache), ("sin", sin)):
            check_dtype(name, tensor, (cos.dtype,))
        is_prompts = as_switch("is_prompts", is_prompts)
        longest = as_size("max_seq_len_in_batch", max_seq_len_in_batch)
        limit = (cos_cache.shape[0], "cos_cache")
        if is_prompts:  # the only case in which ColossalAI reads it
            limit = min(limit, (longest, "max_seq_len_in_batch"))
        batch = sequence_lengths.numel()
        lengths = checked_lengths("sequence_lengths", sequence_lengths, batch, *limit)
        if batch == 0 or cos_cache.shape[0] == 0:
            return
        if is_prompts:
            ends = lengths.cumsum(0)
            require(ends[-1] <= cos.shape[0], "cos has fewer rows than sequence_lengths add up to")
            _, positions = locate_tokens(ends - lengths, lengths, cos.shape[0])
        else:
            cos, sin = leading_rows("cos", cos, batch), sin[:batch]
            positions = lengths - 1
        rows, spare = positions.clamp(min=0), (positions < 0)[:, None]
        for out, cache in ((cos, cos_cache), (sin, sin_cache)):
            out.copy_(torch.where(spare, out, cache.index_select(0, rows)))

    @torch.no_grad()
    def flash_decoding_attention(
        self,
        out: Tensor,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        context_lens: Tensor,
        block_tables: Tensor,
        block_size: int,
        max_context_len: int,
        tmp_out: Tensor | None,
        exp_sums: Tensor | None,
        max_logits: Tensor | None,
        alibi_slopes: Tensor | None,
        scale: float,
        /,
    ) -> None:
        """One query for each sequence. The three workspaces are not needed, and not written."""
        names = ("out", "query", "key_cache", "value_cache", "context_lens", "block_tables")
        check_tensors(names, out, query, key_cache, value_cache, context_lens, block_tables)
        _check_outputs(out=out)
        cache = PagedCache(key_cache, value_cache, block_tables)
        cache.check_tokens("query", query, ("tokens", "H"))
        tokens, heads, dim = query.shape
        check_shape("out", out, (tokens, heads * dim) if out.dim() == 2 else query.shape)
        if as_size("block_size", block_size) != cache.block_size:
            raise ValueError(f"block_size is {block_size}, but the caches have {cache.block_size}")
        longest = as_size("max_context_len", max_context_len)
        with without_autocast(query.device.type):
            attended = self._kernel("paged_attention")(
                query[:, None],
                *cache.for_reading(context_lens, longest, tokens, query.dtype),
                scale=as_float("scale", scale),
                alibi_slopes=alibi_slopes,
                check_indices=False,
            )
        out.copy_(attended.reshape(out.shape))

    @torch.no_grad()
    def convert_fp8(self, source: Tensor, out: Tensor, /) -> None:
        """To fp8 or from it: one of the two is uint8."""
        check_tensors(("source", "out"), source, out)
        check_shape("out", out, source.shape)
        check_dtype("source", source, (*FLOAT_DTYPES, torch.uint8))
        decodes = source.dtype == torch.uint8
        check_dtype("out", out, FLOAT_DTYPES if decodes else (torch.uint8,))
        out.copy_(from_fp8(source) if decodes else to_fp8(source))

    def _rotated(
        self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, high_precision: bool
    ) -> tuple[Tensor, Tensor]:
        """In float32, which `high_precision` demands, and which its absence allows."""
        check_tensors(("query", "key", "cos", "sin"), query, key, cos, sin)
        as_switch("high_precision", high_precision)
        check_shape("query", query, ("tokens", "H", "D"))
        tokens, _, dim = query.shape
        check_shape("key", key, (tokens, "Hkv", dim))
        if dim % 2:
            raise ValueError(f"query has a head size of {dim}; it must be even")
        tables = []
        for name, table in (("cos", cos), ("sin", sin)):
            if table.dim() != 2 or table.shape[1] not in (dim // 2, dim):
                raise ValueError(
                    f"{name} has shape {tuple(table.shape)}, needs (tokens, {dim // 2}) or "
                    f"(tokens, {dim}); to rotate part of each head, pass that slice of it"
                )
            tables.append(leading_rows(name, table, tokens)[:, : dim // 2])
        rotate = self._kernel("rotary_embedding")
        with without_autocast(query.device.type):
            return rotate(query[None], *tables)[0], rotate(key[None], *tables)[0]


def _check_outputs(**outputs: Tensor) -> None:
    check_tensors(tuple(outputs), *outputs.values())
    for name, tensor in outputs.items():
        check_dtype(name, tensor, FLOAT_DTYPES)
        check_writable(name, tensor)
    for name, tensor in outputs.items():
        base = base_of(tensor)
        if base.grad_fn is not None and not is_in_autograd_function():  # which has its own backward
            base.register_hook(functools.partial(_refuse_gradient, name))


def _refuse_gradient(name: str, _: Tensor) -> None:
    raise RuntimeError(
        f"{name} was overwritten by a function of InferenceOpsLoader, which has no gradient; "
        "to train, call the op of kernel_loader.KernelLoader instead"
    )
