"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.functional import pad

from kernel_loader._dispatch.ops import kernel
from kernel_loader.integrations.transformers.attention.bias import for_every_layer
from kernel_loader.integrations.transformers.attention.documents import (
    Bounds,
    bounds_of,
    check_chunks,
    kept_apart,
    warn_if_mixed,
)
from kernel_loader.integrations.transformers.attention.families import takes_sdpa_masks
from kernel_loader.integrations.transformers.attention.keywords import with_dropped
from kernel_loader.integrations.transformers.attention.latent import Latent
from kernel_loader.integrations.transformers.attention.masks import Pattern, pattern_of
from kernel_loader.integrations.transformers.attention.repeats import repeat_of
from kernel_loader.integrations.transformers.attention.slots import Slots, require_causal
from kernel_loader.integrations.transformers.attention.stepping import MEANING, stepped
from kernel_loader.integrations.transformers.attention.weights import (
    attend_eagerly,
    has_eager_attention,
)
from kernel_loader.integrations.transformers.batching.attention import attend_to_requests
from kernel_loader.integrations.transformers.configs import NAME


def attention(
    module: Any,
    query: Tensor,
    key: Tensor | Latent,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `(B, H, S, D)`, and returns `(B, S, H, D)`, and the weights if they are asked for."""
    plain = position_bias is None and sinks is None  # a packed call takes neither
    repeat, latent = None, None
    is_usual = query.is_cuda and plain and softcap is None and s_aux is None
    if is_usual and not is_dynamo_compiling():
        repeat = repeat_of(module, key, attention_mask, (dropout, scaling, is_causal), others)
        if repeat and (out := repeat(query, key, value)) is not None:
            return out, None
    others = with_dropped(others)
    if isinstance(key, Latent):
        latent = key if plain and softcap is None and key.suits(query, dropout, others) else None
        key, value = key.cached if latent else key.expand(*key.cached)
    if (
        others.get("output_attentions")
        and "read_index" not in others
        and has_eager_attention(module)
    ):
        mask = _whole_mask(module, query, key, attention_mask, is_causal, others)
        others = dict(others, dropout=dropout, scaling=scaling, is_causal=is_causal, sinks=sinks)
        others.update(position_bias=position_bias, softcap=softcap, s_aux=s_aux)
        both: tuple[Tensor, Tensor] = attend_eagerly(module, query, key, value, mask, **others)
        return both
    _check_others(module, query, sinks, others)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    (batch, queries, _, _), (kv_batch, length, _, _) = q.shape, k.shape
    if batch != kv_batch:  # such as learned queries, which a whole batch shares
        batch = max(batch, kv_batch)
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if getattr(module, "training", True):  # eager attention asks this, so some models do not
        options["dropout_p"] = dropout

    if (reads := others.get("read_index")) is not None:  # continuous batching
        if not hasattr(reads, "see"):  # as the trial run's does
            scores = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
            return attend_to_requests(module, q[0], k[0], v[0], others, scores), None
        reads.see(module, key, value, attention_mask, plain and _is_causal(module, is_causal))
    bounds = bounds_of(module, others, batch)
    is_stepped = not is_compiling() and hasattr(key, MEANING)
    if is_stepped:
        cached, said = stepped(key, value, attention_mask, queries, _is_causal(module, is_causal))
        if type(cached) is not Slots:
            k, v, (options["seq_len_info_q"], options["seq_len_info_kv"]), padding, _ = cached
            pattern = Pattern(length, said.causal, said.window, padding if said.is_padded else None)
        elif plain and not latent and (found := cached.attend(q, said, options)) is not None:
            return found, None
        else:
            k, v, places = cached
            pattern = Pattern(length, False, None, places.mask(said, position_bias is not None))
    elif attention_mask is None:
        pattern = _implied(_is_causal(module, is_causal), queries, length, bounds, q.device)
    else:
        whole = Pattern(length, False, None, attention_mask)
        pattern = pattern_of(attention_mask, queries, length) or whole
        if pattern.documents and not (plain and queries == length):
            pattern = whole
    if bounds is not None:
        if attention_mask is not None:
            check_chunks(module, attention_mask, bounds)
        pattern = kept_apart(pattern, attention_mask, bounds, q, may_pack=plain)
    elif queries > 1 and not is_stepped:
        warn_if_mixed(module, others.get("position_ids"), pattern)
    keys, causal, window, mask, documents = pattern
    if not causal and not is_compiling():
        require_causal()
    if keys != length:
        k, v = k[:, :keys], v[:, :keys]
    options.update(causal=causal, window=window)
    if documents:
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        out = kernel("flash_attention")(*tokens, *documents, **options)
        return out.contiguous().view(batch, queries, *out.shape[1:]), None

    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., :keys])
    if mask is not None and mask.is_floating_point():
        if mask.dtype != q.dtype:
            mask = mask.to(torch.promote_types(q.dtype, torch.float32))
    elif mask is not None and plain and window is None and softcap is None and s_aux is None:
        mask = for_every_layer(module, mask, q, keys)
    if latent:
        return latent.attend(q, k, v, mask, options), None
    if repeat and keys == length and query.shape[0] == kv_batch and not is_stepped:
        repeat.note((query, key, value), q, k, v, attn_mask=mask, **options)
    if sinks is None:
        return kernel("flash_attention")(q, k, v, attn_mask=mask, **options).contiguous(), None
    out, lse = kernel("flash_attention")(q, k, v, attn_mask=mask, return_lse=True, **options)
    share_of_keys = (lse[..., None] - sinks).sigmoid().transpose(1, 2)
    return (out * share_of_keys).to(out.dtype).contiguous(), None


def _whole_mask(
    module: Any,
    query: Tensor,
    key: Tensor,
    given: Tensor | None,
    is_causal: bool | None,
    others: dict[str, Any],
) -> Tensor | None:
    """The `given` one, with the causality and the documents that it leaves to us."""
    q, length, causal = query.transpose(1, 2), key.shape[2], _is_causal(module, is_causal)
    batch, queries = q.shape[:2]
    if (bounds := bounds_of(module, others, batch)) is not None:
        if given is not None:
            check_chunks(module, given, bounds)
        whole = Pattern(length, given is None and causal and queries > 1, None, given)
        keys, _, _, mask, _ = kept_apart(whole, given, bounds, q, may_pack=False)
        assert mask is not None
        if mask.is_floating_point():
            lowest = torch.finfo(mask.dtype).min
            return pad(mask.clamp(min=lowest), (0, length - keys), value=lowest)
        return pad(mask, (0, length - keys))
    if given is None and causal and queries > 1:
        return torch.ones(1, 1, queries, length, dtype=torch.bool, device=q.device).tril()
    return given


def _implied(
    causal: bool, queries: int, keys: int, bounds: Bounds | None, device: torch.device
) -> Pattern:
    """What no mask means. Causality is top-left: further keys are a static cache's empty slots."""
    if not causal or queries == 1:
        return Pattern(keys, False, None, None)
    if bounds is not None:  # they say where the keys end
        return Pattern(keys, True, None, None)
    if queries <= keys:
        return Pattern(queries, True, None, None)
    top_left = torch.ones(queries, keys, dtype=torch.bool, device=device).tril()
    return Pattern(keys, False, None, top_left)


def _is_causal(module: Any, given: bool | None) -> bool:
    causal = getattr(module, "is_causal", None) if given is None else given
    if causal is None:  # SDPA takes that for causal, and eager attention for what the mask says
        causal = takes_sdpa_masks(type(getattr(module, "config", None)))
    return bool(causal)


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    bias = bias.contiguous()  # T5's has the heads innermost
    if mask is None:
        return bias
    return bias + mask if mask.is_floating_point() else torch.where(mask, bias, -torch.inf)


def _check_others(module: Any, query: Tensor, sinks: Tensor | None, others: dict[str, Any]) -> None:
    """Of the keywords that models pass, the rest only repeat what the mask says."""
    odd_sinks = sinks is not None and sinks.shape != (*query.shape[:3], 1)
    if odd_sinks or others.get("block_indices") is not None:
        name = "sinks that are not (B, H, Sq, 1)" if odd_sinks else "block_indices"
        raise ValueError(
            f'{type(module).__name__} passes {name}, which attn_implementation="{NAME}" '
            'cannot honour; use "eager"'
        )
