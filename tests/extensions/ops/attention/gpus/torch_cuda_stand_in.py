"""CPU kernels for the operators of torch's CUDA attention, with the real ones' checks and quirks.

The operators, their gradient formulas and their shapes under tracing are torch's own. As on a GPU,
each backward trusts the output and the lse that it is given. The faults are those seen on an H100
with torch 2.11, or read in torch's source.
"""

import contextlib
import dataclasses
import threading

import torch
from torch.nn.attention import SDPBackend

from tests.extensions.ops.attention.gpus.flash_attn_stand_in import check_loadable

KERNELS = {
    "_flash_attention_forward": "flash",
    "_efficient_attention_forward": "efficient",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_scaled_dot_product_cudnn_attention": "cudnn",
}


@dataclasses.dataclass
class StandIn:
    calls: list = dataclasses.field(default_factory=list)  # the kernel of each forward call
    plans: set = dataclasses.field(default_factory=set)  # by thread; each would stall
    backward_plans: dict = dataclasses.field(default_factory=dict)
    prefers_cudnn: bool = True
    cudnn_empty_row: float = 0.0
    cudnn_decodes: bool = True
    offsets: int = 2**31  # that the efficient kernel can hold

    def flash(self, q, k, v, starts_q, starts_k, max_q, max_k, dropout_p, causal, debug, **named):
        self.calls.append("flash")
        assert q.dtype.itemsize == 2 and q.shape[-1] == v.shape[-1] <= 256
        assert starts_q is None or max_q > 1
        _check_grid(len(q) if starts_q is None else len(starts_q) - 1)
        if dropout_p and getattr(torch.nn.attention, "current_flash_attention_impl", bool)():
            raise RuntimeError("flash_attention forward unsupported: dropout_p must be 0")
        state = torch.randint(2**31, (2,)) if dropout_p else torch.zeros(2, dtype=torch.int64)
        rule = _flash_rule(k, starts_k, max_k, dropout_p, causal, state, **named)
        out, lse = _forward(q, k, v, rule, _spans(starts_q, starts_k, max_q, max_k))
        lse = lse.where(lse.isfinite(), torch.inf)
        return out, lse, state.to(torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)

    def flash_backward(self, grad, q, k, v, out, lse, starts_q, starts_k, *rest, **named):
        max_q, max_k, dropout_p, causal, state, _ = rest
        rule = _flash_rule(k, starts_k, max_k, dropout_p, causal, state, **named)
        return _backward(grad, q, k, v, out, lse, rule, _spans(starts_q, starts_k, max_q, max_k))

    def flash_heads_first(self, q, k, v, dropout_p=0.0, causal=False, *, scale):
        lengths = q.shape[2], k.shape[2]
        assert not causal or lengths[0] == lengths[1]
        rest = (None, None, *lengths, dropout_p, causal, False)
        out, lse, *others = self.flash(*_swapped(q, k, v), *rest, scale=scale)
        return out.transpose(1, 2), lse, None, None, *lengths, *others

    def flash_heads_first_backward(self, grad, q, k, v, out, *rest, scale):
        return _swapped(*self.flash_backward(*_swapped(grad, q, k, v, out), *rest, scale=scale))

    def efficient(self, q, k, v, bias, *rest, scale):
        *packed, dropout_p, mask_type, keeps_lse = (*rest, False)[:7]
        self.calls.append("efficient")
        assert packed == [None] * 4 and q.shape[2] == k.shape[2]
        assert mask_type != 2 or q.shape[1] <= k.shape[1]
        _check_bias(bias, q, k)
        check_efficient_sizes(q, k, v, bias, dropout_p, self.offsets)
        seed = torch.randint(2**31, ()) if dropout_p else torch.tensor(0)
        out, lse = _forward(q, k, v, _efficient_rule(bias, dropout_p, seed, mask_type, scale))
        lse = torch.nn.functional.pad(lse.where(lse != -torch.inf, 0), (0, -q.shape[1] % 32))
        return out, lse if keeps_lse else lse[..., :0], seed, seed + 0, q.shape[1], k.shape[1]

    def efficient_backward(self, grad, q, k, v, bias, out, *rest, scale):
        lse, dropout_p, seed, _, mask_type, wants_bias = rest[4:]
        _check_bias(bias, q, k)
        assert out.is_contiguous()  # it takes the step between tokens from the shape
        rule = _efficient_rule(bias, dropout_p, seed, mask_type, scale)
        found = _backward(grad, q, k, v, out, lse[..., : q.shape[1]], rule)
        return *found, rule.grad_bias.to(q.dtype) if wants_bias else None

    def heads_first(self, q, k, v, bias, keeps_lse, dropout_p=0.0, causal=False, *, scale):
        rest = (*[None] * 4, dropout_p, int(causal), keeps_lse)
        out, *others = self.efficient(*_swapped(q, k, v), bias, *rest, scale=scale)
        return out.transpose(1, 2), *others[:3]

    def heads_first_backward(self, grad, q, k, v, bias, out, lse, seed, _, *rest, scale):
        dropout_p, wanted, causal = (*rest, False)[:3]
        rest = (*[None] * 4, lse, dropout_p, seed, None, int(causal), wanted[3])
        *found, grad_bias = self.efficient_backward(
            *_swapped(grad, q, k, v), bias, out.transpose(1, 2), *rest, scale=scale
        )
        return *_swapped(*found), grad_bias

    def cudnn(self, q, k, v, bias, keeps_lse, dropout_p=0.0, causal=False, *, scale):
        self.calls.append("cudnn")
        self.plans.add((threading.current_thread(), _plan_key(q, k, v, bias, causal)))
        _check_grid(len(q))
        assert q.dtype.itemsize == 2 and not dropout_p and (bias is None or bias.dtype == q.dtype)
        out, lse = _forward(*_swapped(q, k, v), _efficient_rule(bias, 0, 0, int(causal), scale))
        out = out.masked_fill((lse == -torch.inf).mT[..., None], self.cudnn_empty_row)
        out = _in_order_of(q, out.transpose(1, 2) + (q.shape[2] == 1 and not self.cudnn_decodes))
        lse, seeds = lse[..., None] if keeps_lse else None, (torch.tensor(0), torch.tensor(0))
        return out, lse, None, None, q.shape[2], k.shape[2], *seeds, None

    def cudnn_backward(self, grad, q, k, v, out, lse, seed, offset, bias, *rest, scale):
        causal, given = rest[-1], (grad, out, lse)
        key = _plan_key(q, k, v, bias, causal)
        planned = self.backward_plans.setdefault(key, [x.stride() for x in given])
        grad, out, lse = (x.as_strided(x.shape, s) for x, s in zip(given, planned, strict=True))
        rule = _efficient_rule(bias, 0, 0, int(causal), scale)
        lse = lse.squeeze(3).where(lse.squeeze(3) != -torch.inf, 0)
        dq, dk, dv = _swapped(*_backward(*_swapped(grad, q, k, v, out), lse, rule))
        if k.shape[2] % 128 == 64 and not causal:  # it weighs zeros past the last key
            dq = dq + 0 * (-lse).exp()[..., None].to(dq.dtype)
        return _in_order_of(q, dq), _in_order_of(k, dk), _in_order_of(v, dv)

    def choice(self, q, k, v, mask, dropout_p, causal, *, enable_gqa):
        takes = self.prefers_cudnn and k.shape[2] > 1 and q.shape[3] <= 128
        return (SDPBackend.CUDNN_ATTENTION if takes else SDPBackend.FLASH_ATTENTION).value

    def sdpa(self, q, k, v, mask, *, dropout_p, is_causal, scale, enable_gqa):
        """What torch's function does on a GPU, before and around its kernels."""
        aten, keys = torch.ops.aten, k.shape[2]
        half, learns = q.dtype.itemsize == 2, mask is not None and mask.requires_grad
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, q.new_zeros(()), -torch.inf)
        rest = (True, dropout_p, is_causal)
        takes_cudnn = half and self.prefers_cudnn and not (learns or dropout_p)
        if takes_cudnn and torch.backends.cuda.cudnn_sdp_enabled():
            return aten._scaled_dot_product_cudnn_attention(q, k, v, mask, *rest, scale=scale)[0]
        if half and mask is None:
            return aten._scaled_dot_product_flash_attention(q, k, v, *rest[1:], scale=scale)[0]
        if mask is not None:
            mask = torch.nn.functional.pad(mask, (0, -keys % 8))[..., :keys]
            mask = mask.expand(*q.shape[:3], keys)
        return aten._scaled_dot_product_efficient_attention(q, k, v, mask, *rest, scale=scale)[0]


def check_efficient_sizes(q, k, v, bias, dropout_p, offsets=2**31):
    """Past these, the real kernel reads other memory, or other random numbers in backward."""
    _check_grid(len(q))
    for x in (q, k, v):
        assert (x.shape[1] - 1) * x.stride(1) < offsets, "an illegal access"
        assert (x.shape[2] - 1) * x.stride(2) < 2 * offsets, "the wrong head"
    assert bias is None or (q.shape[1] - 1) * bias.stride(2) < offsets, "the wrong row of the mask"
    assert not dropout_p or q.shape[:3].numel() * k.shape[1] <= offsets, "another pattern"


def _check_grid(sequences):
    if sequences > 65535:
        raise RuntimeError("CUDA error: invalid configuration argument")


def _check_bias(bias, q, k):
    if bias is not None:
        assert bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1]) and bias.dtype == q.dtype
        steps = [bias.storage_offset(), *(bias.stride(d) for d in range(3) if bias.shape[d] > 1)]
        if bias.stride(3) != 1 or any(step % 8 for step in steps):
            raise RuntimeError("attn_bias is not correctly aligned")


def _plan_key(q, k, v, bias, causal):
    return causal, *((x.shape, x.stride(), x.dtype) for x in (q, k, v, bias) if x is not None)


def _in_order_of(model, x):
    if x.shape == model.shape:
        return torch.empty_like(model).copy_(x)
    order = sorted(range(4), key=model.stride, reverse=True)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


@contextlib.contextmanager
def installed(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(torch, "_fused_sdp_choice", stand_in.choice)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in {
            "_flash_attention_forward": stand_in.flash,
            "_flash_attention_backward": stand_in.flash_backward,
            "_scaled_dot_product_flash_attention": stand_in.flash_heads_first,
            "_scaled_dot_product_flash_attention_backward": stand_in.flash_heads_first_backward,
            "_efficient_attention_forward": stand_in.efficient,
            "_efficient_attention_backward": stand_in.efficient_backward,
            "_scaled_dot_product_efficient_attention": stand_in.heads_first,
            "_scaled_dot_product_efficient_attention_backward": stand_in.heads_first_backward,
            "_scaled_dot_product_cudnn_attention": stand_in.cudnn,
            "_scaled_dot_product_cudnn_attention_backward": stand_in.cudnn_backward,
        }.items():
            library.impl(name, kernel, "CPU")
        yield stand_in


@dataclasses.dataclass
class _Rule:
    scale: float
    dropout_p: float
    seed: int
    left: int = -1
    right: int = -1
    top_left: bool = False
    bias: torch.Tensor | None = None
    grad_bias: torch.Tensor | None = None

    def scores(self, q, k):
        queries, keys = q.shape[-2], k.shape[-2]
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        ahead = ahead if self.top_left else ahead - (keys - queries)
        hidden = (self.left >= 0) & (ahead < -self.left) | (self.right >= 0) & (ahead > self.right)
        scale = torch.tensor(self.scale, dtype=torch.float32)
        scores = (q @ k.mT).masked_fill(hidden, -torch.inf) * scale  # wrong unless scale > 0
        return scores if self.bias is None else scores + self.bias

    def kept(self, like):
        chance = torch.rand(like.shape, generator=torch.Generator().manual_seed(int(self.seed)))
        return (chance >= self.dropout_p) / (1 - self.dropout_p)


def _flash_rule(k, starts_k, max_k, dropout_p, causal, state, scale, **sides):
    longest = k.shape[1] if starts_k is None else max_k
    left, right = (sides.get(f"window_size_{side}", -1) for side in ("left", "right"))
    assert max(left, right) < 2**31 - 2**20
    left, right = (-1 if side >= longest else side for side in (left, right))
    right = 0 if causal else longest if left >= 0 and right < 0 else right
    return _Rule(scale, dropout_p, state.long()[0], left, right)


def _efficient_rule(bias, dropout_p, seed, mask_type, scale):
    return _Rule(scale, dropout_p, seed, -1, 0 if mask_type else -1, mask_type == 1, bias)


def _spans(starts_q, starts_k, max_q, max_k):
    if starts_q is None:
        return None
    assert starts_q.dtype == starts_k.dtype == torch.int32
    assert starts_q.diff().max() <= max_q and starts_k.diff().max() <= max_k
    slices = ([*map(slice, x[:-1].tolist(), x[1:].tolist())] for x in (starts_q, starts_k))
    return list(zip(*slices, strict=True))


def _swapped(*tensors):
    return tuple(x.transpose(-3, -2) for x in tensors)


def _by_head(heads, *tensors):
    return (x.float().repeat_interleave(heads // x.shape[-3], -3) for x in _swapped(*tensors))


def _unwritten(like, *shape, dtype=None):
    return like.new_full(shape or like.shape, torch.nan, dtype=dtype)


def _forward(q, k, v, rule, spans=None):
    for x in (q, k, v):
        check_loadable(x)
    heads = q.shape[-2]
    out = _unwritten(q, *q.shape[:-1], v.shape[-1])
    lse = _unwritten(q, *q.shape[:-3], heads, q.shape[-3], dtype=torch.float32)
    for i, j in spans or [(slice(None), slice(None))]:
        rows, keys, values = _by_head(heads, q[i], k[j], v[j])
        scores = rule.scores(rows, keys)
        lse[..., i] = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill(lse[..., i, None] == -torch.inf, 0)
        out[i] = ((weights * rule.kept(weights)) @ values).transpose(-3, -2)
    return out, lse


def _backward(grad, q, k, v, out, lse, rule, spans=None):
    check_loadable(grad.contiguous())
    assert lse.shape[-1] == q.shape[-3] and lse.dtype == torch.float32
    dq, dk, dv = map(_unwritten, (q, k, v))
    for i, j in spans or [(slice(None), slice(None))]:
        pull, rows, keys, values, own = _by_head(q.shape[-2], grad[i], q[i], k[j], v[j], out[i])
        weights = (rule.scores(rows, keys) - lse[..., i, None]).exp()
        kept = rule.kept(weights)
        slopes = weights * (pull @ values.mT * kept - (pull * own).sum(-1, keepdim=True))
        rule.grad_bias = slopes
        dq[i] = (slopes @ keys * rule.scale).transpose(-3, -2)
        for into, each in ((dk, slopes.mT @ rows * rule.scale), (dv, (weights * kept).mT @ pull)):
            into[j] = each.transpose(-3, -2).unflatten(-2, (k.shape[-2], -1)).sum(-2)
    return dq, dk, dv
