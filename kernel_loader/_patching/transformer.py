"""torch's encoder and decoder in inference, as a few fused calls for each layer.

Otherwise their own code runs, and calls their patched parts.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import TransformerDecoderLayer, TransformerEncoder, TransformerEncoderLayer

from kernel_loader._patching import multihead
from kernel_loader._patching.norms import torch_norm
from kernel_loader._patching.products import (
    GELU,
    MARK,
    NO_ACTIVATION,
    RELU,
    SILU,
    called,
    has_own_hooks,
    is_plain_inference,
    product,
    project,
    stock_class,
)
from kernel_loader._patching.recording.programs import activation_of
from kernel_loader._patching.routing import kernel_of
from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.core.torch_private import functorch_active, has_global_hooks
from kernel_loader.extensions.ops.attention.seq_len_info import SeqLenInfo
from kernel_loader.nn._fit import NARROW_DTYPES, is_plain

STOCK_ENCODER = TransformerEncoder.forward
STOCK_ENCODER_LAYER = TransformerEncoderLayer.forward
STOCK_DECODER_LAYER = TransformerDecoderLayer.forward
_FUNCTIONS: dict[Any, int] = {F.relu: RELU, F.gelu: GELU, F.silu: SILU}
_FAST_PATH_CODES = (None, RELU, GELU)  # by a layer's `activation_relu_or_gelu`
_BLOCKS: dict[type, dict[str, Any]] = {
    kind: {name: getattr(kind, name) for name in vars(kind) if name.endswith("_block")}
    for kind in (TransformerEncoderLayer, TransformerDecoderLayer)
}
Attend = Callable[[Any, Tensor, Tensor, Tensor], Tensor]


def encoder(
    self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """Where torch would drop the padded tokens, and give zeros for them, so does this."""
    padding = src_key_padding_mask
    if padding is None or mask is not None or is_causal or not _packs(self, src, padding):
        return STOCK_ENCODER(self, src, mask, padding, is_causal)
    is_frozen = torch.is_grad_enabled() and all(_is_frozen(layer, src) for layer in self.layers)
    with torch.no_grad() if is_frozen else contextlib.nullcontext():
        out = _without_padding(self, src, padding)
    if out is None:
        return STOCK_ENCODER(self, src, mask, padding, is_causal)
    return out if self.norm is None else self.norm(out)


def encoder_layer(
    self: Any,
    src: Any,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = False,
) -> Any:
    given = (src_mask, src_key_padding_mask, is_causal)
    if torch.is_grad_enabled() and _is_frozen(self, src, *given):
        with torch.no_grad():  # or torch's fast path would run
            return encoder_layer(self, src, *given)
    is_ready = is_plain_inference(src) and _is_usual_encoder_layer(self)
    attend = _attention(self._modules["self_attn"], src, src, *given) if is_ready else None
    if attend is None or not (_only_hides(src_mask) and _only_hides(src_key_padding_mask)):
        return STOCK_ENCODER_LAYER(self, src, *given)
    return _encoded(self, src, attend)


def decoder_layer(
    self: Any,
    tgt: Any,
    memory: Any,
    tgt_mask: Any = None,
    memory_mask: Any = None,
    tgt_key_padding_mask: Any = None,
    memory_key_padding_mask: Any = None,
    tgt_is_causal: Any = False,
    memory_is_causal: Any = False,
) -> Any:
    masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
    hints = (tgt_is_causal, memory_is_causal)
    if is_plain_inference(tgt) and _is_usual(self, TransformerDecoderLayer):
        own = _attention(self.self_attn, tgt, tgt, *masks[::2], hints[0])
        cross = _attention(self.multihead_attn, tgt, memory, *masks[1::2], hints[1])
        if own and cross:
            x = _attended(self, self.self_attn, self.norm1, tgt, None, own)
            x = _attended(self, self.multihead_attn, self.norm2, x, memory, cross)
            return _fed_forward(self, self.norm3, x)
    return STOCK_DECODER_LAYER(self, tgt, memory, *masks, *hints)


def why_torch_serves(layer: Any) -> str | None:
    """For an encoder layer that keeps torch's fast path, which calls none of its parts."""
    attention = layer.self_attn
    weight = vars(attention)["_parameters"].get("in_proj_weight")
    if layer.training or not (is_plain(weight) and layer.activation_relu_or_gelu):
        return None
    if not attention.batch_first or attention.in_proj_bias is None or attention.num_heads % 2:
        return None
    if any(part._forward_hooks or part._forward_pre_hooks for part in layer.modules()):
        return None
    is_ours = weight.is_cpu and weight.dtype in NARROW_DTYPES and _is_usual_encoder_layer(layer)
    return None if is_ours else "torch's own fused layer serves it in inference"


def _encoded(layer: Any, x: Tensor, attend: Attend) -> Tensor:
    parts = layer._modules
    x = _attended(layer, parts["self_attn"], parts["norm1"], x, None, attend)
    return _fed_forward(layer, parts["norm2"], x)


def _attended(
    layer: Any, attention: Any, norm: Any, x: Tensor, memory: Tensor | None, attend: Attend
) -> Tensor:
    before = torch_norm(norm, x) if layer.norm_first and memory is None else None
    joint = None
    if before and attention._qkv_same_embed_dim:
        joint = product(x, *multihead.input_projection(attention), norm=before)
    if joint is None:
        query = norm(x) if layer.norm_first else x
        key = query if memory is None else memory
        q, k, v = multihead.projections(attention, query, key, key, True)
    else:
        q, k, v = multihead.by_heads(attention, joint)
    out, last = attend(attention, q, k, v), multihead.output_projection(attention)
    total = product(out, *last, residual=x)
    if total is None:
        total = x + multihead.applied(out, *last, False)
    return total if layer.norm_first else norm(total)


def _fed_forward(layer: Any, norm: Any, x: Tensor) -> Tensor:
    first, second = layer._modules["linear1"], layer._modules["linear2"]
    code = _activation_code(layer)
    before = torch_norm(norm, x) if layer.norm_first and code else None
    fused = project(x, (first,), code, norm=before) if before else None
    if fused is None:
        hidden = norm(x) if layer.norm_first else x
        fused = project(hidden, (first,), code) if code else None
    hidden = layer.activation(called(first, hidden)) if fused is None else fused[0]
    fused = project(hidden, (second,), residual=x)
    total = x + second(hidden) if fused is None else fused[0]
    return total if layer.norm_first else norm(total)


def _attention(
    attention: Any, x: Any, memory: Any, mask: Any, padding: Any, hint: Any
) -> Attend | None:
    """None for a call that the stock code must judge, such as one with a false hint."""
    if not multihead.fits(attention, x, memory, memory, padding, mask, hint) or not x.is_cpu:
        return None
    if hint and not torch.equal(mask != 0, torch.ones_like(mask, dtype=torch.bool).triu_(1)):
        return None
    is_causal = hint and padding is None and mask.shape[-1] == mask.shape[-2]

    def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        merged = None if is_causal else multihead.merged_mask(mask, padding, q)
        out = multihead.attended(layer, q, k, v, merged, is_causal)
        return multihead.by_tokens(layer, out, x.dim())

    return attend


def _only_hides(mask: Tensor | None) -> bool:
    """torch's fast path hides a key for any number but zero, and its other path adds the number."""
    if mask is None or mask.dtype is torch.bool:
        return True
    return can_read(mask) and bool(((mask == 0) | (mask < -1e4)).all())


def _packs(stack: Any, x: Any, padding: Any) -> bool:
    first = stack.layers[0]
    if not (
        getattr(stack, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    ):
        return False
    if first.training or not isinstance(first.self_attn, torch.nn.MultiheadAttention):
        return False
    if not (is_plain(x) and x.is_cpu and x.dim() == 3) or is_compiling():
        return False
    return not torch.is_grad_enabled() or not _wants_gradient(first, x)


def _without_padding(stack: Any, x: Tensor, padding: Tensor) -> Tensor | None:
    """None unless all the padding is on the right."""
    if not multihead.fits(stack.layers[0].self_attn, x, x, x, padding, None, False):
        return None
    real = padding.logical_not()
    if not can_read(real) or (real[:, 1:] > real[:, :-1]).any() or not real.any():
        return None
    if not (is_plain_inference(x) and all(map(_may_be_skipped, stack.layers))):
        for layer in stack.layers:  # torch would give them nested tensors, which no op takes
            x = layer(x, src_mask=None, is_causal=False, src_key_padding_mask=~real)
        return x.masked_fill(~real[..., None], 0)
    lengths = SeqLenInfo.from_lengths(real.sum(1))

    def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = kernel_of(layer)(q[0], k[0], v[0], lengths, lengths)
        return out.flatten(-2)

    tokens = x[real]
    for layer in stack.layers:
        tokens = _encoded(layer, tokens, attend)
    return x.new_zeros(x.shape).index_put_((real,), tokens)


def _may_be_skipped(layer: Any) -> bool:
    return _runs(layer, STOCK_ENCODER_LAYER) and _is_usual_encoder_layer(layer)


def _wants_gradient(layer: Any, *given: Any) -> bool:
    tensors = itertools.chain(given, layer.parameters())
    return any(getattr(each, "requires_grad", False) for each in tensors)


def _is_frozen(layer: Any, *given: Any) -> bool:
    """Whether no gradient can arise in it, not even from a hook or an activation of its user's."""
    if layer.training or is_compiling() or functorch_active() or has_global_hooks():
        return False
    if _wants_gradient(layer, *given) or not _may_be_skipped(layer):
        return False
    has_wrappers = any(layer._modules[name]._modules for name in ("linear1", "linear2"))
    return bool(_activation_code(layer)) and not has_wrappers


def _is_usual_encoder_layer(layer: Any) -> bool:
    """torch's fast path goes by the activation that the layer was built with, and has one GELU."""
    if not _is_usual(layer, TransformerEncoderLayer):
        return False
    return _FAST_PATH_CODES[layer.activation_relu_or_gelu] in (None, _activation_code(layer))


def _is_usual(layer: Any, kind: type) -> bool:
    """Whether the parts that we would not call are torch's own, and do nothing else."""
    for name, block in _BLOCKS[kind].items():
        if getattr(getattr(layer, name), "__func__", None) is not block:
            return False
    for name, part in layer._modules.items():
        if name.endswith("attn"):
            has_extras = not _runs(part, multihead.STOCK) or part.bias_k is not None
            if has_extras or part.add_zero_attn or (part.training and part.dropout):
                return False
        elif name.startswith("dropout"):
            is_idle = type(part) is torch.nn.Dropout and not (part.training and part.p)
            if not (is_idle or type(part) is torch.nn.Identity) or has_own_hooks(part):
                return False
        elif part is None or has_own_hooks(part):
            return False
    return True


def _runs(layer: Any, stock: Any) -> bool:
    kind = stock_class(type(layer))
    is_ours = MARK in vars(layer) and kind.forward is stock
    return is_ours and kind.__call__ is torch.nn.Module.__call__ and not has_own_hooks(layer)


def _activation_code(layer: Any) -> int:
    activation = layer.activation
    code = _FUNCTIONS.get(activation) or activation_of(activation)
    return max(code or NO_ACTIVATION, NO_ACTIVATION)
