"""ColossalAI's two softmax loaders, against float64."""

import pytest
import torch

from kernel_loader.compat import colossalai
from tests.support.dropins import assert_near

UNITS = [(torch.float32, 2**-20), (torch.float16, 2**-10), (torch.bfloat16, 2**-7)]
SCALE = torch.tensor([0.75])[0]  # as ColossalAI's layers pass it

masked = colossalai.ScaledMaskedSoftmaxLoader().load()
causal = colossalai.ScaledUpperTriangleMaskedSoftmaxLoader().load()


def exact(scores, hidden, grad):
    """Hidden scores become a large negative number, after scaling. Their gradient is not zeroed."""
    logits = (0.75 * scores.double()).masked_fill(hidden, -1e4).requires_grad_()
    out = logits.softmax(-1)
    return out, 0.75 * torch.autograd.grad(out, logits, grad.double())[0]


@pytest.mark.parametrize(("dtype", "unit"), UNITS)
@pytest.mark.parametrize(("batch", "mask_dtype"), [(1, torch.bool), (2, torch.uint8)])
def test_with_a_mask(served, dtype, unit, batch, mask_dtype):
    scores, grad = torch.randn(2, 2, 3, 4, 37).to(dtype)
    hidden = torch.rand(batch, 1, 4, 37) < 0.5
    hidden[0, 0, 1] = True
    want, want_grad = exact(scores, hidden, grad)

    out = masked.forward(scores.requires_grad_(), hidden.to(mask_dtype), SCALE)
    assert served.names == {"scaled_masked_softmax_cpu"}
    assert out.dtype == dtype and not out.requires_grad
    assert_near(out, want, unit)
    assert masked.backward(grad, out, SCALE) is grad
    assert_near(grad, want_grad, 2 * unit)


@pytest.mark.parametrize(("dtype", "unit"), UNITS)
def test_above_the_diagonal_nothing_is_read(served, dtype, unit):
    scores, grad = torch.randn(2, 3, 19, 19).to(dtype)
    hidden = torch.ones(19, 19, dtype=torch.bool).triu(1)
    want, want_grad = exact(scores, hidden, grad)

    out = causal.forward(scores.masked_fill(hidden, torch.nan), SCALE)
    assert served.names == {"scaled_masked_softmax_cpu"}
    assert_near(out, want, unit)
    assert_near(
        causal.backward(grad.masked_fill(hidden, torch.nan), out, SCALE), want_grad, 2 * unit
    )


def test_an_expanded_gradient_is_left_alone():
    out, grad = causal.forward(torch.randn(2, 4, 4), 1.0), torch.ones(()).expand(2, 4, 4)
    assert causal.backward(grad, out, 1.0).abs().max() < 1e-6
    assert grad.eq(1).all()


def test_the_rows_of_a_block_are_colossalais():
    keys = (1, 16, 17, 128, 129, 2048)
    assert [masked.get_batch_per_block(8, n, 2, 4) for n in keys] == [256, 16, 8, 8, 4, 4]


def test_bad_arguments():
    scores = torch.randn(2, 3, 4, 5)
    with pytest.raises(TypeError, match="mask has dtype float32"):
        masked.forward(scores, scores, 1.0)
    with pytest.raises(ValueError, match=r"mask has shape \(5, 4\)"):
        masked.forward(scores, torch.ones(5, 4, dtype=torch.bool), 1.0)
    with pytest.raises(ValueError, match=r"scores has shape \(3, 4, 5\), needs \(B \* H, 4, 4\)"):
        causal.forward(scores[0], 1.0)
    with pytest.raises(ValueError, match="grad_out has shape"):
        masked.backward(scores[:1], scores, 1.0)
