"""flash-attn's rotary embeddings, against products of complex numbers in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_loader.compat.flash_attn.layers import rotary
from tests.support.accelerator import as_accelerator, waits
from tests.support.dropins import assert_near, assert_same_gradients


def turned(x, factors, interleaved=False):
    """Of `(B, S, H, D)`, by complex `(B, S, R/2)`."""
    x, half = x.double(), factors.shape[-1]
    pairs = (
        torch.arange(2 * half).view(-1, 2).T if interleaved else torch.arange(2 * half).view(2, -1)
    )
    product = torch.complex(x[..., pairs[0]], x[..., pairs[1]]) * factors[..., None, :]
    return x.index_copy(-1, pairs.flatten(), torch.cat([product.real, product.imag], -1))


def tables():
    factors = torch.polar(torch.ones(12, 3).double(), torch.randn(12, 3).double())
    return factors, factors.real.float(), factors.imag.float()


def made_from(leaf, kind):
    """Autograd allows only the last to change in place."""
    if kind == "one of several views":
        return torch.stack([leaf, leaf]).unbind()[1]
    return leaf if kind == "leaf" else leaf * 1


KINDS = ["leaf", "one of several views", "result"]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    offsets=st.sampled_from([0, 7, torch.tensor([7, 2])]),
    interleaved=st.booleans(),
    inplace=st.booleans(),
    kind=st.sampled_from(KINDS),
    lengths=st.sampled_from([None, [5, 5], [0, 3], [4, 1]]),
)
def test_whole_and_packed_sequences(offsets, interleaved, inplace, kind, lengths):
    (factors, cos, sin), whole = tables(), torch.randn(2, 5, 2, 8)
    real = torch.arange(5) < torch.tensor(lengths or [5, 5])[:, None]
    leaf = (whole[real] if lengths else whole).requires_grad_()
    padded = torch.zeros(2, 5, 2, 8).index_put((real,), leaf) if lengths else leaf.clone()
    want = turned(
        padded, factors[torch.as_tensor(offsets).view(-1, 1) + torch.arange(5)], interleaved
    )
    want = want[real] if lengths else want
    ends = torch.tensor([0, *lengths]).cumsum(0).int() if lengths else None
    x, before = made_from(leaf, kind), leaf.detach().clone()
    with as_accelerator(), waits() as waited:
        got = rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets, ends, 5)
    assert not waited
    assert_near(got, want)
    assert torch.equal(x, got if inplace else before)
    assert_same_gradients(got, want, (leaf,))


@pytest.mark.parametrize("used", ["the argument", "both", "what it is a view of"])
@pytest.mark.parametrize("of_a_leaf", [False, True])
def test_a_gradient_that_would_miss_the_rotation_is_refused(of_a_leaf, used):
    (_, cos, sin), leaf = tables(), torch.randn(2, 5, 48, requires_grad=True)
    qkv = (leaf if of_a_leaf else leaf * 1).view(2, 5, 3, 2, 8)
    q = qkv.unbind(2)[1]
    out = rotary.apply_rotary_emb(q, cos, sin, inplace=True)
    loss = {"the argument": q, "both": q + out, "what it is a view of": qkv}[used].sum()
    with pytest.raises(RuntimeError, match="pass inplace=False"):
        loss.backward()
    assert leaf.grad is None


def test_a_leaf_is_rotated_again_and_then_used_as_it_is():
    (factors, cos, sin), leaf = tables(), torch.randn(2, 12, 2, 8, requires_grad=True)
    rotary.apply_rotary_emb(leaf, cos, sin, inplace=True)
    with pytest.raises(RuntimeError, match="pass inplace=False"):
        leaf.sum().backward()
    want = turned(leaf.clone(), factors)
    assert_same_gradients(rotary.apply_rotary_emb(leaf, cos, sin, inplace=True), want, (leaf,))


@pytest.mark.parametrize("saves_its_result", [False, True])
def test_the_parts_of_one_projection_are_rotated_in_turn(saves_its_result):
    (factors, cos, sin), leaf = tables(), torch.randn(2, 12, 3, 2, 8, requires_grad=True)
    project = torch.exp if saves_its_result else torch.sin
    q, k, v = project(leaf).unbind(2)
    want = turned(q.clone(), factors) * turned(k.clone(), factors) * v
    q, k, v = project(leaf).unbind(2)
    q, k = (rotary.apply_rotary_emb(x, cos, sin, inplace=True) for x in (q, k))
    if saves_its_result:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            (q * k * v).sum().backward()
    else:
        assert_same_gradients(q * k * v, want, (leaf,))


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_formula(interleaved):
    (factors, cos, sin), x = tables(), torch.randn(2, 12, 2, 8)
    want = turned(x, factors, interleaved)
    assert_near(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), want)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale_base", [None, 4])
@pytest.mark.parametrize("layout", ["qkv", "grouped", "kv"])
def test_the_layer(served, layout, scale_base, kind):
    layer = rotary.RotaryEmbedding(6, base=50, scale_base=scale_base)
    leaf = torch.randn(2, 5, 8 if layout == "grouped" else 6, 8, requires_grad=True)
    with torch.inference_mode():
        layer(torch.zeros(1, 8, 3, 1, 8))  # its tables must serve training too
    positions, pairs = torch.arange(3, 8).double()[:, None], torch.arange(3).double()
    factors = (1j * positions * 50 ** (-pairs / 3)).exp()
    gain = ((pairs / 3 + 0.4) / 1.4) ** ((positions - 4) / scale_base) if scale_base else 1
    q, k, v = leaf.split([leaf.shape[2] - 4, 2, 2], 2)
    want = torch.cat([turned(q, factors * gain), turned(k, factors / gain), v], 2)
    x = made_from(leaf, kind)
    if layout == "kv":
        q, kv = layer(x[:, :, :2], x[:, :, 2:].unflatten(2, (2, 2)), 3)
        got = torch.cat([q, kv.flatten(2, 3)], 2)
    elif layout == "qkv":
        got = layer(x.unflatten(2, (3, 2)), seqlen_offset=3).flatten(2, 3)
    else:
        got = layer(x, seqlen_offset=torch.tensor([3, 3]), num_heads_q=4)
    assert served.names == {"rotary_embedding_cpu"}
    assert_near(got, want)
    assert torch.equal(x, got)
    assert_same_gradients(got, want, (leaf,))
    assert not layer.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["leaf", "result"])
def test_a_rotation_in_place_compiles(kind):
    (factors, cos, sin), leaf = tables(), torch.randn(2, 12, 2, 8, requires_grad=True)
    want, x = turned(leaf.clone(), factors), made_from(leaf, kind)
    compiled = torch.compile(rotary.apply_rotary_emb, fullgraph=True, backend="aot_eager")
    got = compiled(x, cos, sin, inplace=True)
    assert_near(got, want)
    assert torch.equal(x, got)
    assert_same_gradients(got, want, (leaf,))


def test_a_layer_in_half_precision_keeps_exact_frequencies():
    layer, x = rotary.RotaryEmbedding(8).bfloat16(), torch.ones(1, 1, 3, 1, 8)
    factors = (3000j * 10000 ** (-torch.arange(4).double() / 4)).exp()
    want = turned(x[:, :, 0], factors)
    assert_near(layer(x, seqlen_offset=3000)[:, :, 0], want, 1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqlen_offsets": 8}, "outside the positions"),
        ({"seqlen_offsets": torch.tensor([0, -1])}, "outside the positions"),
        ({"seqlen_offsets": torch.tensor([0])}, "seqlen_offsets has shape"),
        ({"sin": torch.ones(12, 2)}, "cos and sin have shapes"),
        ({"cu_seqlens": torch.tensor([0, 2])}, "x has shape"),
        ({"x": torch.ones(4, 2, 8), "cu_seqlens": torch.tensor([0, 5])}, "cu_seqlens must rise"),
    ],
)
def test_a_refused_call_changes_nothing(changes, message):
    _, cos, sin = tables()
    given = {"x": torch.ones(2, 5, 2, 8), "cos": cos, "sin": sin, **changes}
    with pytest.raises(ValueError, match=message):
        rotary.apply_rotary_emb(**given, inplace=True)
    assert (given["x"] == 1).all()
