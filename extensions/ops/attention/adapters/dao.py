"""Attention through flash-attn 2, 3 or 4.

The first-use check runs eagerly and without dropout. With several generations installed, another
one may therefore serve a compiled call, or one with dropout.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.refusal import Refusal, RefusalError
from kernel_loader.extensions.core.torch_private import constant_result
from kernel_loader.extensions.ops.attention import FLASH_ATTENTION
from kernel_loader.extensions.ops.attention.adapters import dao_generations as generations
from kernel_loader.extensions.ops.attention.adapters import flash2_quirks
from kernel_loader.extensions.ops.attention.adapters.vendor_inputs import vendor_inputs
from kernel_loader.extensions.ops.attention.options import Window
from kernel_loader.extensions.ops.attention.unpad import (
    Packing,
    attend_dense_or_packed,
    band,
)


def attention_for(machine: Machine) -> Callable[..., Any]:
    """Import the generations that suit the machine. Each call goes to the best that accepts it."""
    modules = {generation.number: _import(generation) for generation in generations.usable(machine)}

    bind = FLASH_ATTENTION._contract().bind

    @functools.cache
    def best(call: Call) -> tuple[int, bool]:
        verdicts = generations.judge(call, machine)
        generation = next(generation for generation, reasons in verdicts.items() if not reasons)
        device = generations.gpu_of(call, machine)
        return generation.number, generations.keeps_head_sizes(generation, call, device)

    @constant_result
    def choose(*call: Any) -> tuple[int, bool]:
        return best(Call(*call))

    def flash_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        call = bind(q, k, v, **options)[0]
        number, keep_sizes = choose(*call)
        attend = functools.partial(
            _attend, modules[number], number, keep_sizes, "deterministic" in call.features
        )
        return attend_dense_or_packed(attend, q, k, v, **options)

    return flash_attention


def _import(generation: generations.Generation) -> ModuleType:
    try:
        module = importlib.import_module(generation.module)
        for name in ("flash_attn_func", "flash_attn_varlen_func"):  # a bare folder imports too
            getattr(module, name)
    except Exception as error:
        reason = f"importing {generation} failed: {type(error).__name__}: {error}"
        fix = f"reinstall {generation.package.distribution} for this torch, or uninstall it"
        raise RefusalError(Refusal(reason, fix, broken=True)) from error
    return module


def _attend(
    module: ModuleType,
    number: int,
    keep_sizes: bool,
    deterministic: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    inputs = vendor_inputs(q, k, v, scale, dropout_p, one_size=not keep_sizes)
    q, k, v = inputs.q, inputs.k, inputs.v  # torch 2.6 cannot compile a slice of a named tuple
    keywords = {**_keywords(number, **options), "softmax_scale": inputs.scale}
    if inputs.dropout_p:
        keywords["dropout_p"] = inputs.dropout_p
    if deterministic:
        keywords["deterministic"] = True
    run = functools.partial(_run, module, keywords)
    if number == 4:  # the others switch to their inputs' GPU themselves
        with torch.cuda.device_of(q):
            out, lse = run(q, k, v, packing)
    elif number == 2 and "window_size" in keywords and not keywords["causal"]:
        out, lse = flash2_quirks.attend_looking_ahead(run, q, k, v, packing)
    else:
        out, lse = run(q, k, v, packing)
    out = inputs.finish(out)
    return out, flash2_quirks.true_lse(out, lse) if lse is not None and number == 2 else lse


def _keywords(
    number: int,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> dict[str, Any]:
    """Only what is in use, since older versions lack some, and by name, since the order differs."""
    keywords: dict[str, Any] = {"causal": causal}
    if window is not None:
        unbounded = None if number == 4 else -1
        keywords["window_size"] = tuple(unbounded if s < 0 else s for s in band(causal, window))
    if softcap is not None:
        keywords["softcap"] = softcap
    if alibi_slopes is not None:
        keywords["alibi_slopes"] = alibi_slopes.float().contiguous()
    if sinks is not None:
        keywords["learnable_sink"] = sinks.float().contiguous()
    if return_lse:
        keywords["return_lse" if number == 4 else "return_attn_probs"] = True
    return keywords


def _run(
    module: ModuleType,
    keywords: dict[str, Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
) -> tuple[Tensor, Tensor | None]:
    if packing is None:
        result = module.flash_attn_func(q, k, v, **keywords)
    else:
        queries, keys = packing
        # Where the lengths are unread, some of these tokens may belong to no sequence.
        one_each = isinstance(queries.lengths, (tuple, list)) and len(q) == len(queries.starts) - 1
        result = module.flash_attn_varlen_func(
            *(q, k, v),
            cu_seqlens_q=queries.starts,
            cu_seqlens_k=keys.starts,
            max_seqlen_q=flash2_quirks.longest_query(queries, one_each),
            max_seqlen_k=keys.longest,
            **keywords,
        )
    if isinstance(result, Tensor):
        return result, None
    asked = "return_lse" in keywords or "return_attn_probs" in keywords
    return result[0], result[1] if asked else None
