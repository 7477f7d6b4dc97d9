"""`quantize` on plain torch modules."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kernel_loader import QuantizedWeight, describe, patch, quantize, record_calls, unpatch
from kernel_loader._patching.quantizing.layers import NOT_QUANTIZED, to_blocks, to_floats
from kernel_loader.extensions.ops.quantized.samples import Draw, random_weight
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.nn import QuantizedLinear

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")


class Inherits(nn.Linear):
    def width(self):
        return self.out_features


class Casts(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype), bias=self.bias.type_as(x))


class Transposes(nn.Linear):
    def forward(self, x):
        return x @ self.weight.t() + self.bias


class MayScale(nn.Linear):
    scale = 1.0

    def forward(self, x, shift=0.0):
        return super().forward(x) * self.scale + shift


class Doubles(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Unpacks(nn.Linear):
    def forward(self, x):
        return torch.einsum("...i,oi->...o", x, self.weight) + self.bias


class Constrains(nn.Linear):
    def forward(self, x):
        if self.training:
            self.weight.data.clamp_(-9, 9)
        return super().forward(x)


class NamedAttention(nn.MultiheadAttention):
    pass


class OwnAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 2)


def decoder():
    return nn.TransformerDecoderLayer(64, 4, 96, activation="gelu", norm_first=True)


# What builds it, and the width of each input.
MODELS = {
    "subclasses": (
        lambda: nn.Sequential(*(kind(64, 64) for kind in (Inherits, Casts, Transposes, MayScale))),
        [64],
    ),
    "encoder": (encoder, [64]),
    "decoder": (decoder, [64, 64]),
    "attention": (lambda: NamedAttention(64, 4, bias=False), [64, 64, 64]),
    "narrow keys": (lambda: nn.MultiheadAttention(64, 4, kdim=32, vdim=96), [64, 32, 96]),
}


def build(name):
    make, widths = MODELS[name]
    model, inputs = make().eval(), [torch.randn(3, 5, width) for width in widths]
    for parameter in model.parameters():
        if parameter.dim() == 1:  # which start as constants
            parameter.data += 0.1 * torch.randn_like(parameter)

    def run(model):
        with torch.no_grad():
            out = model(*(x.to(next(model.parameters()).dtype) for x in inputs))
        return out[0] if isinstance(out, tuple) else out

    return model, run


def reasons(model):
    return {n: vars(m)[NOT_QUANTIZED] for n, m in model.named_modules() if NOT_QUANTIZED in vars(m)}


def assert_near(found, exact):
    assert (found - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("name", MODELS)
def test_every_product_runs_on_blocks(name, monkeypatch):
    model, run = build(name)
    exact = run(copy.deepcopy(model).double())
    quantize(model)
    assert not reasons(model) and all(p.dim() == 1 for p in model.parameters())
    with monkeypatch.context() as changes, record_calls() as calls:
        changes.setattr(QuantizedWeight, "dequantize", None)
        assert_near(run(model), exact)
    assert {"quantized_linear_cpu", "fused_linear_cpu"} & calls.counts.keys()
    assert_near(run(unpatch(model)), exact)


@pytest.mark.parametrize("name", MODELS)
def test_it_comes_back_from_states_pickles_and_blocks(name):
    model, run = build(name)
    stock, file = copy.deepcopy(model), io.BytesIO()
    torch.save(quantize(model, "q4_0").state_dict(), file)
    fresh = quantize(build(name)[0])
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [type(m) for m in other.modules()] == [type(m) for m in model.modules()]
        assert torch.equal(run(other), run(model))

    fresh.load_state_dict(stock.state_dict())  # as 0.1.0 stored these layers
    assert_close(run(fresh), run(stock))

    expected = run(model)
    to_floats(model)
    assert [type(m) for m in unpatch(model).modules()] == [type(m) for m in stock.modules()]
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert_near(expected, run(model))


def test_a_subclass_keeps_its_members_and_its_forward():
    model, x = quantize(build("subclasses")[0]), torch.randn(2, 64)
    assert isinstance(model[0], Inherits) and isinstance(model[0], QuantizedLinear)
    assert model[0].width() == 64
    before, model[3].scale = model[3](x), 3.0
    assert_close(model[3](x, shift=1.0), 3 * before + 1)
    assert_near(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
    assert type(unpatch(model.requires_grad_())[1]) is Casts


def test_layers_that_compute_something_else_stay_in_floats():
    kinds = (Doubles, Unpacks, Constrains)
    model = nn.ModuleList([nn.Linear(64, 64), *(kind(64, 64) for kind in kinds)])
    model.extend([OwnAttention(64, 4), nn.MultiheadAttention(40, 4), nn.MultiheadAttention(64, 4)])
    random = torch.get_rng_state()
    assert reasons(quantize(model.eval(), skip="6.in_proj")) == {
        **{f"{at}": f"{kind.__name__} has code of its own" for at, kind in enumerate(kinds, 1)},
        "4.out_proj": "the model's code reads its weight",
        "5": "its 40 inputs do not fill blocks of 32",
        "5.out_proj": "its 40 inputs do not fill blocks of 32",
        "6": "it is in skip",
    }
    assert torch.equal(torch.get_rng_state(), random)


@torch.no_grad()
def test_an_encoder_takes_padding_and_compiles():
    model, x = build("encoder")[0], torch.randn(2, 5, 64)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    exact = model(x, src_key_padding_mask=padding)
    assert_near(quantize(model)(x, src_key_padding_mask=padding), exact)
    assert_near(
        torch.compile(model.layers[0], fullgraph=True, backend="eager")(x), model.layers[0](x)
    )


def test_a_refusal_leaves_attention_as_it_was():
    model = encoder()
    model.layers[1].self_attn.in_proj_weight.data[5, 5] = torch.nan
    before = [type(m) for m in model.modules()], [*model.state_dict()]
    with pytest.raises(ValueError, match=r"layers.1.self_attn.in_proj.weight.*not finite"):
        quantize(model)
    assert ([type(m) for m in model.modules()], [*model.state_dict()]) == before


def test_unfrozen_attention_gets_the_float_gradients():
    model, x = quantize(build("encoder")[0]), torch.randn(2, 5, 64)
    stock = copy.deepcopy(model)
    to_floats(unpatch(stock))
    for each in (model.requires_grad_(), stock):
        (each(x) * x).sum().backward()
    grads = [each.layers[0].self_attn.in_proj_weight.grad for each in (model, stock)]
    assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_no_model_library_is_imported():
    script = """if True:
        import sys, torch, kernel_loader
        layer = torch.nn.TransformerEncoderLayer(32, 2, 32)
        assert kernel_loader.quantize(layer).linear1.format == "q8_0"
        assert not {"transformers", "diffusers"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("format", FORMATS)
def test_an_embedding_gives_the_rows_of_its_blocks(format):
    layer, weight = (
        torch.nn.Embedding(70, 256),
        random_weight(Draw(0, torch.float32), format, 70, 256),
    )
    to_blocks([layer], weight, torch.float32)
    every = torch.arange(70)
    for ids in (every[69], every[31:34].int(), every.view(7, 10).t(), every[::9], every[:0]):
        assert torch.equal(layer(ids), weight.dequantize()[ids])
    for bad in ([70], [-1], [0] * 40 + [70], [0] * 40 + [-1]):
        with pytest.raises(IndexError):
            layer(torch.tensor(bad))


def test_describe_names_the_kinds_of_layer_that_stay_in_floats():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, 32, 32))

        def forward(self, x):
            return x @ self.weight

    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), Experts(), nn.Conv1d(4, 4, 1))
    assert "not quantized" not in describe(patch(model))
    rows = describe(quantize(model)).splitlines()
    assert [row.split()[0] for row in rows if "not quantized" in row] == ["Experts", "Conv1d"]
