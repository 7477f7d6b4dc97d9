"""`MultiheadAttention` and the layers that torch builds on it, beside the stock ones."""

import copy
import pickle
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from kernel_loader import describe, patch, quantize
from tests.support.drawn import mostly, seeded
from tests.support.plain_models import CLOSE, counted, randomized

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("ours_first"),
]
X = torch.randn(3, 5, 32, generator=torch.Generator().manual_seed(0))
RIGHT = torch.arange(5) >= torch.tensor([[4], [2], [3]])
HOLES = RIGHT.roll(1, 1) & (torch.arange(5) > 0)
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)
rarely = mostly(False, True, odds=3)


def additive(mask):
    return torch.zeros(mask.shape).masked_fill(mask, -torch.inf)


@seeded(100)
@given(st.data(), st.booleans(), st.booleans(), st.booleans(), rarely, rarely)
def test_attention_takes_what_torchs_takes(data, batch_first, has_gradient, is_own, alone, narrow):
    draw, is_own = data.draw, is_own and not narrow
    options = dict(bias=not draw(rarely), add_bias_kv=draw(rarely), add_zero_attn=draw(rarely))
    options |= dict(batch_first=batch_first, kdim=8 if narrow else None, vdim=8 if narrow else None)
    stock = randomized(nn.MultiheadAttention(32, 2, **options))
    keys = 5 if is_own else 4
    laid_out = (lambda x: x[0]) if alone else (lambda x: x if batch_first else x.transpose(0, 1))
    query = laid_out(X).clone().requires_grad_(has_gradient)
    key = query if is_own else laid_out(X.cos()[:, :keys, : stock.kdim])
    form = draw(st.sampled_from([additive, torch.clone, lambda mask: mask * -1.5]))
    mask = draw(st.sampled_from([None, CAUSAL, CAUSAL.repeat(2 if alone else 6, 1, 1)]))
    padding = draw(st.sampled_from([None, HOLES[0] if alone else HOLES]))
    given = dict(need_weights=draw(st.booleans()), average_attn_weights=draw(st.booleans()))
    given["is_causal"] = mask is not None and draw(rarely)
    for name, hidden in dict(attn_mask=mask, key_padding_mask=padding).items():
        given[name] = None if hidden is None else form(hidden[..., :keys])

    def results(layer):
        with torch.set_grad_enabled(has_gradient):
            out = layer(query, key, key, **given)
        wanted = [query, *layer.parameters()]
        return out, has_gradient and torch.autograd.grad(out[0].sin().sum(), wanted)

    with counted() as calls:
        got = results(patch(copy.deepcopy(stock)))
    assert_close(got, results(stock), atol=1e-4, rtol=1e-4)
    assert calls["linear"] >= 2 and calls["flash_attention"] >= (not given["need_weights"])


@pytest.mark.parametrize(
    "given",
    [
        dict(is_causal=True),
        dict(attn_mask=CAUSAL[:4]),
        dict(attn_mask=CAUSAL.long()),
        dict(key_padding_mask=RIGHT[:1]),
    ],
)
def test_a_bad_call_gets_torchs_error(given):
    stock = nn.MultiheadAttention(32, 2, batch_first=True)
    with pytest.raises((AssertionError, RuntimeError)) as wanted:
        stock(X, X, X, **given)
    with pytest.raises(wanted.type, match=re.escape(str(wanted.value))):
        patch(stock)(X, X, X, **given)


def encoder(norm_first=False, activation="relu", batch_first=True, **options):
    options |= dict(activation=activation, batch_first=batch_first, norm_first=norm_first)
    layer = nn.TransformerEncoderLayer(32, 2, 64, **options)
    return randomized(nn.TransformerEncoder(layer, 2, nn.LayerNorm(32)))


MASKS = {
    "none": {},
    "padded": dict(src_key_padding_mask=RIGHT),
    "padded, additive": dict(src_key_padding_mask=additive(RIGHT)),
    "holes": dict(src_key_padding_mask=HOLES),
    "causal": dict(mask=additive(CAUSAL)),
    "causal and padded": dict(mask=CAUSAL, src_key_padding_mask=RIGHT, is_causal=True),
}


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_an_encoder_gives_stocks_values_at_every_position(masks, norm_first):
    stock = encoder(norm_first, "gelu" if norm_first else "relu")
    ours, rounded = patch(copy.deepcopy(stock)), quantize(copy.deepcopy(stock))
    expected = {"linear": 8, "flash_attention": 2, "layer_norm": 1 if norm_first else 5}
    with torch.no_grad():
        want = stock(X, **masks)
        for model, tolerance in ((ours, 2e-5), (rounded, 0.1)):
            with counted() as calls:
                assert_close(model(X, **masks), want, atol=tolerance, rtol=1e-4)
            assert calls == expected
    with counted() as calls:
        assert_close(ours.requires_grad_(False)(X, **masks), want, **CLOSE)
    assert calls == expected


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, dict(mask=CAUSAL * -1.5)),
        ({}, dict(mask=CAUSAL.T, is_causal=True)),
        ({}, dict(src_key_padding_mask=RIGHT | torch.tensor([[True], [False], [False]]))),
        (dict(activation=nn.GELU("tanh")), MASKS["padded"]),
        (dict(activation=torch.tanh, bias=False), MASKS["padded"]),
        (dict(activation=nn.SiLU(), batch_first=False), {}),
    ],
)
@torch.no_grad()
def test_unusual_encoders_and_masks(options, masks):
    stock = encoder(**options)
    assert_close(patch(copy.deepcopy(stock))(X, **masks), stock(X, **masks), **CLOSE)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_whole_transformer_in_inference_and_in_training(norm_first):
    stock = randomized(nn.Transformer(32, 2, 1, 1, 64, 0, batch_first=True, norm_first=norm_first))
    ours = pickle.loads(pickle.dumps(patch(copy.deepcopy(stock))))
    masks = dict(tgt_mask=CAUSAL[:4, :4], src_key_padding_mask=RIGHT, memory_key_padding_mask=RIGHT)

    def run(model):
        return model(X, X.cos()[:, :4], **masks)

    with torch.no_grad(), counted() as calls:
        assert_close(run(ours), run(stock), **CLOSE)
    assert (calls["linear"], calls["flash_attention"]) == (4 + 8, 3)
    with counted() as calls:
        found = [
            torch.autograd.grad(run(model.train()).sin().sum(), [*model.parameters()])
            for model in (ours, stock)
        ]
    assert_close(*found, atol=1e-4, rtol=1e-4)
    assert calls["flash_attention"] == 3


@torch.no_grad()
def test_hooks_and_overridden_blocks_run():
    class Halved(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) / 2

    stock = encoder()
    stock.layers[1] = randomized(Halved(32, 2, 64, activation=torch.tanh, batch_first=True))
    ours = patch(copy.deepcopy(stock))
    for both in zip(stock.modules(), ours.modules(), strict=True):
        hooks = [
            layer.register_forward_pre_hook(lambda _, xs: (xs[0] / 2, *xs[1:])) for layer in both
        ]
        assert_close(ours(X), stock(X), **CLOSE)
        for hook in hooks:
            hook.remove()


@pytest.mark.parametrize(("make", "tolerance"), [(patch, 2e-5), (quantize, 0.1)])
@torch.no_grad()
def test_padding_gets_the_same_values_when_a_layer_has_a_hook(make, tolerance):
    stock, seen = encoder(), []
    ours = make(copy.deepcopy(stock))
    ours.layers[1].linear1.register_forward_hook(lambda *_: seen.append(1))
    got, want = (model(X, src_key_padding_mask=RIGHT) for model in (ours, stock))
    assert_close(got, want, atol=tolerance, rtol=1e-4)
    assert seen == [1]


def test_a_hook_may_train_within_a_frozen_encoder():
    stock, shift = encoder().requires_grad_(False), torch.zeros(32, requires_grad=True)
    gradients = []
    for model in (patch(copy.deepcopy(stock)), stock):
        model.layers[1].linear2.register_forward_hook(lambda _, __, out: out + shift)
        gradients += torch.autograd.grad(model(X).sin().sum(), shift)
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_torchs_tools_take_a_patched_encoder():
    stock = encoder()
    ours = patch(copy.deepcopy(stock))
    for tool in (torch.jit.script, lambda m: torch.fx.symbolic_trace(nn.Sequential(m))):
        assert_close(tool(ours)(X), stock(X), **CLOSE)


@pytest.mark.slow
def test_a_patched_encoder_compiles_whole():
    stock, graphs = encoder(dropout=0).train(), []
    ours = patch(copy.deepcopy(stock))
    compiled = torch.compile(ours, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    assert_close(compiled(X, CAUSAL, RIGHT, True), stock(X, CAUSAL, RIGHT, True), **CLOSE)
    assert "flash_attention" in graphs[0]


def test_describe_says_when_torchs_fast_path_serves():
    assert "left alone" not in describe(patch(encoder()))
    assert re.search("Attention +2 +quantized_linear, flash", describe(quantize(encoder())))
    table = describe(patch(encoder(activation=nn.GELU("tanh"))))
    assert re.search("Linear +4 +left alone: torch's own fused layer", table)
