"""What the tests of the drop-ins share."""

from typing import NamedTuple

import torch

OURS = "flash_attention_cpu"


class KernelCall(NamedTuple):
    extension: str
    args: tuple
    options: dict


class Served(list):
    def add(self, *call):
        self.append(KernelCall(*call))

    @property
    def names(self):
        return {call.extension for call in self}


def assert_near(got, want, tolerance=2e-5):
    """Relative to the largest value, as the error of a sum is."""
    assert got.shape == want.shape
    if want.numel():
        got, want = got.detach(), want.detach()
        assert (got - want).abs_().max() <= tolerance * max(float(want.abs().max()), 1e-3)


def assert_same_gradients(got, want, inputs, tolerance=2e-5):
    weights = torch.randn_like(got)
    ours = torch.autograd.grad(got, inputs, weights)
    theirs = torch.autograd.grad(want, inputs, weights.to(want.dtype))
    scale = max(float(gradient.abs().max()) for gradient in theirs if gradient.numel())
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance * max(scale, 1.0))


def exact_attention(
    q, k, v, *, causal=False, window=(-1, -1), scale=None, softcap=0.0, slopes=None, bias=None
):
    """One `(S, H, D)` sequence in float64, aligned bottom-right. Returns `(out, lse)`."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    if slopes is not None:
        scores = scores - slopes[:, None, None] * behind.abs()
    if bias is not None:
        scores = scores + bias
    left, right = window[0], 0 if causal else window[1]
    hidden = ((left >= 0) & (behind > left)) | ((right >= 0) & (-behind > right))
    weights = scores.masked_fill(hidden, -1e300).softmax(-1) * ~hidden
    lse = scores.detach().masked_fill(hidden, -torch.inf).logsumexp(-1)
    return torch.einsum("hij,jhd->ihd", weights, v), lse
