"""CPU kernels for the operators of torch's CUDA attention, with the real ones' checks and quirks.

The operators, their gradient formulas and their shapes under tracing are torch's own. As on a GPU,
each backward trusts the output and the lse that it is given.
"""

import contextlib
import dataclasses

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
    plans: set = dataclasses.field(default_factory=set)  # each would stall
    prefers_cudnn: bool = True
    cudnn_empty_row: float = 0.0

    def flash(self, q, k, v, starts_q, starts_k, max_q, max_k, dropout_p, causal, debug, **named):
        self.calls.append("flash")
        assert q.dtype.itemsize == 2 and q.shape[-1] == v.shape[-1] <= 256
        assert starts_q is None or max_q > 1
        state = torch.randint(2**31, (2,)) if dropout_p else torch.zeros(2, dtype=torch.int64)
        rule = _flash_rule(k, starts_k, max_k, dropout_p, causal, state, **named)
        out, lse = _forward(q, k, v, rule, _spans(starts_q, starts_k, max_q, max_k))
        lse = lse.where(lse.isfinite(), torch.inf)
        return out, lse, state.to(torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)

    def flash_backward(self, grad, q, k, v, out, lse, starts_q, starts_k, *rest, **named):
        max_q, max_k, dropout_p, causal, state, _ = rest
        rule = _flash_rule(k, starts_k, max_k, dropout_p, causal, state, **named)
        return _backward(grad, q, k, v, out, lse, rule, _spans(starts_q, starts_k, max_q, max_k))

    def efficient(self, q, k, v, bias, *rest, scale):
        *packed, dropout_p, mask_type, keeps_lse = (*rest, False)[:7]
        self.calls.append("efficient")
        assert packed == [None] * 4 and q.shape[2] == k.shape[2]
        assert mask_type != 2 or q.shape[1] <= k.shape[1]
        if bias is not None:
            assert bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1])
            assert bias.dtype == q.dtype and bias.stride(3) == 1 and bias.storage_offset() % 8 == 0
            assert all(bias.stride(d) % 8 == 0 for d in range(3) if bias.shape[d] > 1)
        seed = torch.randint(2**31, ()) if dropout_p else torch.tensor(0)
        out, lse = _forward(q, k, v, _efficient_rule(bias, dropout_p, seed, mask_type, scale))
        lse = torch.nn.functional.pad(lse.where(lse != -torch.inf, 0), (0, -q.shape[1] % 32))
        return out, lse if keeps_lse else lse[..., :0], seed, seed + 0, q.shape[1], k.shape[1]

    def efficient_backward(self, grad, q, k, v, bias, out, *rest, scale):
        lse, dropout_p, seed, _, mask_type, _ = rest[4:]
        rule = _efficient_rule(bias, dropout_p, seed, mask_type, scale)
        return *_backward(grad, q, k, v, out, lse[..., : q.shape[1]], rule), None

    def heads_first(self, q, k, v, bias, keeps_lse, dropout_p=0.0, causal=False, *, scale):
        rest = (*[None] * 4, dropout_p, int(causal), keeps_lse)
        out, *others = self.efficient(*_swapped(q, k, v), bias, *rest, scale=scale)
        return out.transpose(1, 2), *others[:3]

    def heads_first_backward(self, grad, q, k, v, bias, out, lse, seed, _, *rest, scale):
        dropout_p, _, causal = (*rest, False)[:3]
        rule = _efficient_rule(bias, dropout_p, seed, int(causal), scale)
        found = _backward(*_swapped(grad, q, k, v, out), lse[..., : q.shape[2]], rule)
        return *_swapped(*found), None

    def cudnn(self, q, k, v, bias, keeps_lse, dropout_p=0.0, causal=False, *, scale):
        self.calls.append("cudnn")
        self.plans.add((q.shape, k.shape, q.stride(), k.stride(), bias is None, causal))
        assert q.dtype.itemsize == 2 and not dropout_p and (bias is None or bias.dtype == q.dtype)
        out, lse = _forward(*_swapped(q, k, v), _efficient_rule(bias, 0, 0, int(causal), scale))
        out = out.masked_fill((lse == -torch.inf).mT[..., None], self.cudnn_empty_row)
        lse, seeds = lse[..., None] if keeps_lse else None, (torch.tensor(0), torch.tensor(0))
        return out.transpose(1, 2), lse, None, None, q.shape[2], k.shape[2], *seeds, None

    def cudnn_backward(self, grad, q, k, v, out, lse, seed, offset, bias, *rest, scale):
        rule = _efficient_rule(bias, 0, 0, int(rest[-1]), scale)
        lse = lse.squeeze(3).where(lse.squeeze(3) != -torch.inf, 0)
        return _swapped(*_backward(*_swapped(grad, q, k, v, out), lse, rule))

    def choice(self, q, k, v, mask, dropout_p, causal, *, enable_gqa):
        takes = self.prefers_cudnn and k.shape[2] > 1 and q.shape[3] <= 128
        return (SDPBackend.CUDNN_ATTENTION if takes else SDPBackend.FLASH_ATTENTION).value


@contextlib.contextmanager
def installed(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(torch, "_fused_sdp_choice", stand_in.choice)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in {
            "_flash_attention_forward": stand_in.flash,
            "_flash_attention_backward": stand_in.flash_backward,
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
        dq[i] = (slopes @ keys * rule.scale).transpose(-3, -2)
        for into, each in ((dk, slopes.mT @ rows * rule.scale), (dv, (weights * kept).mT @ pull)):
            into[j] = each.transpose(-3, -2).unflatten(-2, (k.shape[-2], -1)).sum(-2)
    return dq, dk, dv
