"""Stand-ins for flash-attn 2, 3 and 4 on the CPU, with the checks and quirks of their kernels."""

import itertools
import sys
import types

import torch

_COMMON = {"softmax_scale", "causal", "window_size", "softcap", "deterministic"}
_KEYWORDS = {
    2: _COMMON | {"dropout_p", "alibi_slopes", "return_attn_probs"},
    3: _COMMON | {"return_attn_probs"},
    4: _COMMON | {"learnable_sink", "return_lse"},
}
MODULES = {2: "flash_attn", 3: "flash_attn_interface", 4: "flash_attn.cute"}


def install(monkeypatch):
    """Returns the list of calls, each as (generation, q, keywords)."""
    calls = []
    for number, name in MODULES.items():
        stand_in, module = _StandIn(number, calls), types.ModuleType(name)
        module.flash_attn_func, module.flash_attn_varlen_func = stand_in.dense, stand_in.varlen
        monkeypatch.setitem(sys.modules, name, module)
    return calls


def check_loadable(x):
    """The real kernels fault, or read the wrong memory, on anything else."""
    assert x.numel() and x.shape[-1] % 8 == 0 and x.stride(-1) == 1
    assert x.storage_offset() % 8 == 0
    steps = zip(x.shape[:-1], x.stride(), strict=False)
    assert all(stride % 8 == 0 for size, stride in steps if size > 1)


class _StandIn:
    def __init__(self, number, calls):
        self.number, self.calls = number, calls

    def dense(self, q, k, v, **keywords):
        assert q.dim() == 4
        results = self._each(q, k, v, zip(q, k, v, strict=True), k.shape[1], keywords)
        return self._result(*map(torch.stack, results), keywords)

    def varlen(
        self, q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **keywords
    ):
        assert q.dim() == 3 and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
        rows, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        assert max_seqlen_q >= max(rows) and max_seqlen_k >= max(keys)
        assert self.number != 2 or max_seqlen_q > 1 or len(q) == len(rows)
        sequences = zip(q.split(rows), k.split(keys), v.split(keys), strict=True)
        outs, lses = self._each(q, k, v, sequences, max_seqlen_k, keywords)
        return self._result(torch.cat(outs), torch.cat(lses, 1), keywords)

    def _each(self, q, k, v, sequences, longest, keywords):
        self.calls.append((self.number, q, keywords))
        assert keywords.keys() <= _KEYWORDS[self.number]
        assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] <= 256
        sizes = (q.shape[-1], v.shape[-1])
        assert sizes[0] == sizes[1] or (self.number > 2 and sizes == (192, 128))
        if self.number == 4 and q.requires_grad and q.shape[-2] != k.shape[-2]:  # as on sm90
            assert sizes[0] == sizes[1]
        assert not (self.number == 3 and keywords.get("deterministic") and sizes[0] > 192)
        assert keywords.get("dropout_p", 0) < 1
        assert not (keywords.get("dropout_p") and keywords.get("softcap"))
        for x in (q, k, v):
            check_loadable(x)
        slopes = keywords.get("alibi_slopes")
        assert slopes is None or slopes.dtype == torch.float32
        slopes = slopes if slopes is not None and slopes.dim() == 2 else itertools.repeat(slopes)
        pairs = zip(sequences, slopes, strict=False)
        results = [
            self._one(*qkv, own, self._band(keywords, longest), keywords) for qkv, own in pairs
        ]
        return zip(*results, strict=True)

    def _band(self, keywords, longest):
        sides = keywords.get("window_size", (-1, -1))
        assert self.number == 4 or None not in sides
        left, right = (-1 if side is None else side for side in sides)
        assert max(left, right) < 2**31 - 2**20
        if self.number == 2:  # it takes Sk keys for unbounded, on both sides
            left, right = (-1 if side >= longest else side for side in (left, right))
            right = longest if left >= 0 and right < 0 else right
        return left, 0 if keywords.get("causal") else right

    def _one(self, q, k, v, slopes, band, keywords):
        group, dtype = q.shape[1] // k.shape[1], q.dtype
        q, k, v = (x.float().transpose(0, 1) for x in (q, k, v))
        scores = q @ k.repeat_interleave(group, 0).mT
        scale = torch.tensor(keywords["softmax_scale"], dtype=torch.float32)
        if softcap := keywords.get("softcap"):
            scores, scale = torch.tanh(scores * scale / softcap), softcap
        columns = torch.arange(k.shape[1])
        ahead = columns - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        if slopes is not None:
            shifted = band == (-1, 0)  # the same softmax, but another lse
            scores = scores + slopes[:, None, None] / scale * (columns if shifted else -ahead.abs())
        hidden = ((band[0] >= 0) & (ahead < -band[0])) | ((band[1] >= 0) & (ahead > band[1]))
        scores = scores.masked_fill(hidden, -torch.inf) * scale  # wrong unless scale > 0
        if (sinks := keywords.get("learnable_sink")) is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, q.shape[1], 1)], 2)
        empty = (scores == -torch.inf).all(2)
        scores = scores.masked_fill(empty[..., None], 0)
        weights = (scores.softmax(2) * ~empty[..., None])[..., : k.shape[1]]
        weights = torch.nn.functional.dropout(weights, keywords.get("dropout_p", 0.0))
        out = (weights @ v.repeat_interleave(group, 0)).transpose(0, 1).to(dtype)
        lse = scores.logsumexp(2).masked_fill(empty, -torch.inf)
        return out, lse.where(lse.isfinite(), torch.inf) if self.number == 2 else lse

    def _result(self, out, lse, keywords):
        if out.requires_grad:
            out.grad_fn.register_prehook(lambda grads: check_loadable(grads[0]))
        if self.number == 4:
            return out, lse if keywords.get("return_lse") else None
        if not keywords.get("return_attn_probs"):
            return out
        return (out, lse.detach(), None) if self.number == 2 else (out, lse.detach())
