"""A stand-in for xformers' kernel on the CPU, and for the bias classes where xformers is absent."""

import dataclasses
import sys
import types

import torch

from tests.extensions.ops.attention.gpus.flash_attn_stand_in import check_loadable


def install(monkeypatch):
    """Returns the list of calls, each as (q, k, bias)."""
    calls = []

    def kernel(q, k, v, **keywords):
        calls.append((q, k, keywords["attn_bias"]))
        return memory_efficient_attention(q, k, v, **keywords)

    ops, biases = map(types.ModuleType, ("xformers.ops", "xformers.ops.fmha.attn_bias"))
    ops.memory_efficient_attention = kernel
    biases.LowerTriangularFromBottomRightMask = _Causal
    biases.BlockDiagonalMask = _Blocks
    for module in (ops, biases):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return calls


def memory_efficient_attention(q, k, v, attn_bias=None, p=0.0, scale=None):
    """Gives NaN for a query with no key, or a scale that is not positive, as a kernel may."""
    assert q.shape[2:-1] == k.shape[2:-1] and p < 1
    assert q.dim() == 4 or not any(x.requires_grad for x in (q, k, v))
    for x in (q, k, v):
        check_loadable(x)
    wide_q, wide_k, wide_v = (x.float().flatten(2, -2).transpose(1, 2) for x in (q, k, v))
    scores = wide_q @ wide_k.mT
    if attn_bias is not None:
        scores = scores + attn_bias.materialize(scores.shape)
    weights = torch.nn.functional.dropout((scores * scale).softmax(-1), p)
    return (weights @ wide_v).transpose(1, 2).unflatten(2, q.shape[2:-1]).to(q.dtype)


@dataclasses.dataclass
class _Causal:
    window: int | None = None  # counts the diagonal

    def make_local_attention(self, window):
        return _Causal(window)

    def materialize(self, shape):
        shift = shape[-1] - shape[-2]
        seen = torch.ones(shape[-2:]).tril(shift)
        return (seen if self.window is None else seen.triu(shift - self.window + 1)).log()


@dataclasses.dataclass
class _Blocks:
    shapes: list[tuple[int, int]]
    within: _Causal | None = None

    @classmethod
    def from_seqlens(cls, queries, keys, *, device):
        return cls(list(zip(queries, keys, strict=True)))

    def make_causal_from_bottomright(self):
        return self.make_local_attention_from_bottomright(None)

    def make_local_attention_from_bottomright(self, window):
        assert all(queries <= keys for queries, keys in self.shapes)
        return _Blocks(self.shapes, _Causal(window))

    def materialize(self, shape):
        block = self.within.materialize if self.within else torch.zeros
        return torch.block_diag(*(block(each).exp() for each in self.shapes)).log()
