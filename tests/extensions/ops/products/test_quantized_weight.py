"""`QuantizedWeight` and its layer. The `gguf` package is the independent check of each format."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import QuantizedWeight, record_calls
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.quantized.samples import random_weight
from kernel_loader.extensions.shared.blocks import weight as weight_module
from kernel_loader.extensions.shared.blocks.formats import FORMATS, float16_at
from kernel_loader.nn import QuantizedLinear

gguf = pytest.importorskip("gguf")
DRAW = Draw(0, torch.float32)


def kind(format):
    return gguf.GGMLQuantizationType[format.upper()]


@pytest.fixture(params=[1 << 20, 1], ids=["whole", "slabs"])
def slabs(request, monkeypatch):
    monkeypatch.setattr(weight_module, "_SLAB_VALUES", request.param)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_means_what_gguf_says(format, slabs):
    values, size = gguf.GGML_QUANT_SIZES[kind(format)]
    blocks = torch.randint(256, (70, 3, size), dtype=torch.uint8)
    blocks[..., FORMATS[format].scales] &= 0xBF  # finite scales
    blocks = blocks.flatten(1)

    weight = QuantizedWeight.from_gguf(blocks, format)

    assert (weight.shape, weight.format) == ((70, 3 * values), format)
    assert torch.equal(weight.to_gguf(), blocks)
    expected = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind(format)))
    assert torch.equal(weight.dequantize(), expected)


def test_every_finite_float16_is_read_exactly():
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    halves = halves[halves.isfinite()][:, None]
    assert torch.equal(float16_at(halves.view(torch.uint8), 0), halves.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_q8_0_has_the_bytes_of_gguf(dtype, slabs):
    format = "q8_0"
    matrix = torch.randn(96, 70).t() * torch.logspace(-6, 3, 70)[:, None]
    matrix[0], matrix[1, :32] = 0, torch.arange(32) * 7.5 - 127  # no scale; exact halves
    matrix = matrix.to(dtype).requires_grad_()
    expected = gguf.quantize(matrix.detach().float().contiguous().numpy(), kind(format))
    assert torch.equal(QuantizedWeight.quantize(matrix, format).to_gguf(), torch.tensor(expected))


def test_it_takes_what_the_gguf_reader_gives_and_owns_its_memory():
    blocks = gguf.quantize(torch.randn(32, 32).numpy(), kind("q4_1"))
    weight = QuantizedWeight.from_gguf(blocks, "Q4_1")
    weight.to_gguf().zero_()
    assert torch.equal(weight.to_gguf(), torch.from_numpy(blocks))
    assert weight.nbytes == blocks.nbytes


def with_one(value):
    matrix = torch.ones(40, 64)
    matrix[37, 40] = value
    return matrix


@pytest.mark.parametrize(
    ("make", "given", "format", "error", "message"),
    [
        (
            "quantize",
            torch.ones(4, 40),
            "q8_0",
            ValueError,
            "weight has 40 inputs.* multiple of 32",
        ),
        ("quantize", with_one(torch.nan), "q8_0", ValueError, "weight .* not finite"),
        ("quantize", with_one(torch.nan), "q4_0", ValueError, "weight .* not finite"),
        ("quantize", with_one(-torch.inf), "q4_0", ValueError, "weight .* not finite"),
        ("quantize", with_one(1e7), "q8_0", ValueError, "weight .* too large"),
        ("quantize", with_one(1e5), "q5_1", ValueError, "weight .* too large for q5_1"),
        ("quantize", torch.ones(4, 256), "q4_k_m", ValueError, "format .* one of q8_0, q4_0, "),
        ("quantize", torch.ones(4, 64), "q4_k", ValueError, "64 inputs.* multiple of 256"),
        ("quantize", torch.ones(32), "q8_0", ValueError, r"must be \(outputs, inputs\)"),
        ("quantize", torch.ones(4, 32).int(), "q8_0", TypeError, "weight has dtype int32"),
        ("quantize", [[1.0] * 32], "q8_0", TypeError, "weight must be a tensor"),
        ("from_gguf", torch.ones(4, 35).byte(), "q8_0", ValueError, "35 bytes.* multiple of 34"),
        ("from_gguf", torch.ones(4, 18).byte(), "q4_k", ValueError, "18 bytes.* multiple of 144"),
        ("from_gguf", torch.ones(4, 34), "q8_0", TypeError, "blocks has dtype float32"),
        ("from_gguf", torch.ones(4, 34).byte(), "q2_k", ValueError, "format is 'q2_k'"),
        ("from_gguf", torch.ones(4, 34).byte(), 8, TypeError, "format must be a string"),
        ("from_gguf", torch.full((4, 210), 255).byte(), "q6_k", ValueError, "not finite"),
        ("from_gguf", torch.full((4, 17), 253).byte(), "mxfp4", ValueError, "not finite"),
    ],
)
def test_bad_input(make, given, format, error, message):
    with pytest.raises(error, match=message):
        getattr(QuantizedWeight, make)(given, format)


def test_a_pickle_holds_the_bytes_of_gguf():
    weight = random_weight(DRAW, "q5_k", 40, 256)
    for stored in (weight, QuantizedLinear(weight)):
        assert weight.to_gguf().numpy().tobytes() in pickle.dumps(stored)
        assert b"extensions" not in pickle.dumps(stored)
    for other in (pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight)):
        assert (other.format, other.to_gguf().tolist()) == ("q5_k", weight.to_gguf().tolist())


def test_the_layer_runs_trains_its_bias_and_survives_casts():
    stock, x = torch.nn.Linear(64, 40), torch.randn(70, 64, requires_grad=True)
    layer = QuantizedLinear.from_linear(stock)
    with record_calls() as calls:
        out = layer(x)
    out.sum().backward()

    assert calls.counts == {"quantized_linear_cpu": 1}
    assert (out - stock(x)).norm() < 0.02 * out.norm()
    assert [p.grad.tolist() for p in layer.parameters() if p.requires_grad] == [[70.0] * 40]
    assert_close(x.grad, layer.weight.dequantize().sum(0).expand_as(x))
    assert (layer.bfloat16()(x.bfloat16()) - out).norm() < 0.02 * out.norm()
    assert layer.to("meta")(x.bfloat16().to("meta")).shape == (70, 40)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_the_layer_comes_back_whole():
    layer, x = QuantizedLinear(random_weight(DRAW, "q4_k", 40, 256), torch.randn(40)), DRAW(3, 256)
    state = saved_and_loaded(layer.state_dict(), weights_only=True)
    assert torch.equal(state["weight"], layer.weight.to_gguf())

    # q4_0 takes as many bytes as q4_k.
    loaded = QuantizedLinear.from_linear(torch.nn.Linear(256, 40), "q4_0")
    loaded.load_state_dict(state)
    assigned = QuantizedLinear.from_linear(torch.nn.Linear(256, 40, device="meta"))
    assigned.load_state_dict(state, assign=True)
    whole = saved_and_loaded(layer, weights_only=False)
    for other in (loaded, assigned, whole, copy.deepcopy(layer)):
        assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "Missing key.*weight"),
        ({"weight": torch.ones(40, 64)}, "weight: blocks has dtype float32"),
        ({"weight": torch.ones(40, 34).byte()}, r"has shape \(40, 32\), not \(40, 64\)"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    layer = QuantizedLinear(weight := random_weight(DRAW, "q8_0", 40, 64))
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert torch.equal(layer.weight.to_gguf(), weight.to_gguf())
