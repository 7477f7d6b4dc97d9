"""`softcap` and `logit_scale` of `linear_cross_entropy`."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader.extensions.ops.losses import formulas

any_backend = pytest.mark.parametrize("backend", ["cpu", "reference"])


def load(backend):
    return KernelLoader(strict=True).load(f"linear_cross_entropy_{backend}")


def by_torch(hidden, weight, target, bias, softcap, logit_scale, **options):
    logits = F.linear(hidden, weight, bias) * logit_scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    return F.cross_entropy(logits, target, **options)


@any_backend
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("softcap", "scale"), [(2.0, 1.0), (0, 0.25), (30.0, -3.0), (None, 0.0)])
def test_chunks_follow_torch_in_float64(backend, reduction, softcap, scale, monkeypatch):
    monkeypatch.setattr(formulas, "_CPU_CHUNK_LOGITS", 1)
    torch.manual_seed(0)
    tensors = torch.randn(300, 8), torch.randn(77, 8), torch.randn(77)
    target = torch.randint(77, (300,)).where(torch.rand(300) < 0.9, -100)
    options = dict(softcap=softcap, logit_scale=scale, reduction=reduction, label_smoothing=0.1)

    def results(function, dtype):
        hidden, weight, bias = leaves = [x.to(dtype, copy=True).requires_grad_() for x in tensors]
        loss = function(hidden, weight, target, bias=bias, **options)
        return loss, *torch.autograd.grad(loss.square().sum(), leaves)

    got, want = results(load(backend), torch.float32), results(by_torch, torch.float64)
    for found, truth in zip(got, want, strict=True):
        assert (found - truth).norm() <= 2e-6 * truth.norm()


@any_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_logit_far_past_the_cap_has_no_gradient(backend, dtype):
    hidden = torch.tensor([[500.0, -500.0, 900.0]], dtype=dtype, requires_grad=True)
    loss = load(backend)(hidden, torch.eye(3, dtype=dtype), torch.tensor([1]), softcap=3.3)
    assert_close(loss, F.cross_entropy(torch.tensor([3.3, -3.3, 3.3]), torch.tensor(1)))
    assert not torch.autograd.grad(loss, hidden)[0].any()


@any_backend
def test_a_cap_does_not_hide_nan(backend):
    weight = torch.eye(3).index_fill(0, torch.tensor(2), torch.nan)
    assert load(backend)(torch.ones(1, 3), weight, torch.tensor([1]), softcap=3.0).isnan()


@pytest.mark.parametrize(
    ("name", "value"),
    [("softcap", -1.0), ("softcap", torch.nan), ("logit_scale", torch.inf), ("logit_scale", "2")],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        load("cpu")(torch.ones(1, 3), torch.eye(3), torch.tensor([1]), **{name: value})
