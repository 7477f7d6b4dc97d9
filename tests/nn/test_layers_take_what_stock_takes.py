"""Stock layers and ours on the same drawn settings: the same result, or the same error."""

import contextlib
import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parametrize
from torch.testing import assert_close
from transformers import LlamaConfig, Phi3Config
from transformers.activations import ACT2FN
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3MLP
from transformers.pytorch_utils import Conv1D

from kernel_loader import nn
from kernel_loader.integrations.transformers import patch
from tests.support.drawn import (
    DTYPES,
    NARROW,
    Doubling,
    assert_same_outcome,
    mostly,
    seeded,
    set_tensor,
    tensors,
)
from tests.support.patching import IDS, tiny

dtypes = st.sampled_from(NARROW * 3 + DTYPES)
rows = st.lists(mostly(3, 0, 1, 2, odds=1), max_size=3)
autocasts = mostly(False, True, odds=2)
epsilons = mostly(
    1e-5,
    None,
    0.3,
    0,
    0.0,
    1,
    True,
    -0.5,
    1e-50,
    1e300,
    math.inf,
    math.nan,
    torch.tensor(0.1),
    odds=2,
)
LAYERS = [
    lambda: torch.nn.Linear(4, 4),
    lambda: torch.nn.LayerNorm(4),
    lambda: torch.nn.RMSNorm(4),
    lambda: LlamaRMSNorm(4),
    lambda: Conv1D(4, 4),
]
SIZES = dict(hidden_size=4, intermediate_size=6, num_attention_heads=1)


def replacements(stock):
    """The patched layer and, for one of torch's, that of `kernel_loader.nn`."""
    yield patch(copy.copy(stock))
    if type(stock).__module__.startswith("torch.nn"):
        ours = copy.copy(stock)
        ours.__class__ = getattr(nn, type(stock).__name__)
        yield ours


def assert_layers_agree(stock, x, autocast):
    for ours in replacements(stock):
        assert type(ours) is not type(stock)
        assert_same_outcome(lambda: stock(x), lambda ours=ours: ours(x), autocast=autocast)


@pytest.mark.parametrize("transposed", [False, True])
@seeded(100)
@given(st.data(), dtypes, rows, mostly(5, 0, 1), mostly(4, 0, 1), autocasts)
def test_linear_layers(transposed, data, dtype, rows, inputs, outputs, autocast):
    layer = Conv1D(outputs, inputs) if transposed else torch.nn.Linear(1, 1)
    shape = (inputs, outputs) if transposed else (outputs, inputs)
    set_tensor(layer, "weight", data.draw(tensors(shape, dtype)))
    set_tensor(layer, "bias", data.draw(tensors((outputs,), dtype) | st.none()))
    assert_layers_agree(layer, data.draw(tensors((*rows, inputs), dtype)), autocast)


@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.RMSNorm])
@seeded(100)
@given(st.data(), dtypes, rows, mostly((6,), (2, 6), (1,), (0,), (), odds=2), epsilons, autocasts)
def test_torchs_norms(kind, data, dtype, rows, shape, eps, autocast):
    layer = kind(shape, eps)
    own_dtype = data.draw(mostly(dtype, *NARROW, odds=2))
    for name in list(layer._parameters):
        set_tensor(layer, name, data.draw(tensors(shape, own_dtype) | st.none()))
    assert_layers_agree(layer, data.draw(tensors((*rows, *shape), dtype)), autocast)


@pytest.mark.parametrize("kind", [LlamaRMSNorm, GemmaRMSNorm])
@seeded(80)
@given(st.data(), dtypes, rows, mostly(6, 0, 1), epsilons, autocasts)
def test_a_familys_norm(kind, data, dtype, rows, size, eps, autocast):
    layer = kind(size, eps)
    set_tensor(layer, "weight", data.draw(tensors((size,), dtype)))
    assert_layers_agree(layer, data.draw(tensors((*rows, size), dtype, odds=4)), autocast)


@seeded(80)
@given(st.data(), dtypes, rows, st.sampled_from(["silu", "gelu", "gelu_pytorch_tanh"]), autocasts)
def test_a_gated_mlp_whatever_its_projections_return(data, dtype, rows, activation, autocast):
    layer = LlamaMLP(LlamaConfig(hidden_act=activation, **SIZES))
    gate, up = (data.draw(tensors((*rows, 6), dtype)) for _ in range(2))
    for name, part in dict(gate_proj=lambda _: gate, up_proj=lambda _: up).items():
        set_tensor(layer, name, part)
    layer.down_proj = torch.nn.Identity()
    ours, x = patch(copy.copy(layer)), torch.ones(4)
    stock = copy.copy(layer)
    stock._modules = dict(layer._modules, act_fn=ACT2FN[activation])
    assert_same_outcome(lambda: stock(x), lambda: ours(x), autocast=autocast, strides=False)


@seeded(25)
@given(st.data(), dtypes, st.sampled_from(["gelu", "gelu_new", "gelu_python"]), autocasts)
def test_a_gelu(data, dtype, name, autocast):
    assert_layers_agree(ACT2FN[name], data.draw(tensors((2, 4, 4096), dtype, odds=2)), autocast)


@pytest.fixture(scope="module")
def patched_loss():
    return patch(tiny()).loss_function


@seeded(100)
@given(
    data=st.data(),
    dtype=dtypes,
    rows=rows,
    label_dtype=mostly(torch.int64, torch.int32, torch.uint8, torch.float32),
    ignore_index=mostly(-100, 2, torch.tensor(2), 2.0, odds=2),
    items=mostly(None, 0, 7, 2.5, torch.tensor(7), torch.tensor([7]), odds=1),
    shifted=st.booleans(),
    autocast=autocasts,
)
def test_the_loss(
    patched_loss, data, dtype, rows, label_dtype, ignore_index, items, shifted, autocast
):
    logits = data.draw(tensors((*rows, 5), dtype))
    labels = (torch.arange(math.prod(rows)) * 3 % 5).view(rows).to(label_dtype)
    labels = data.draw(mostly(labels, labels.flatten(), labels[None], labels.flatten()[1:]))
    arguments = (logits, labels, 5, items, ignore_index, labels if shifted else None)
    assert_same_outcome(
        lambda: ForCausalLMLoss(*arguments), lambda: patched_loss(*arguments), autocast=autocast
    )


@pytest.mark.parametrize(
    ("weight", "bias"),
    [
        (torch.ones(4), None),
        (torch.ones(2, 4).to_sparse(), None),
        (torch.ones(2, 4).as_subclass(Doubling), None),
        (torch.ones(2, 4), torch.tensor(1.0)),
        (torch.ones(2, 4), torch.ones(3, 1)),
        (torch.ones(2, 4, dtype=torch.int64), None),
        (torch.ones(2, 4, dtype=torch.complex64), None),
    ],
)
def test_unusual_weights_give_torchs_product(weight, bias):
    stock, x = torch.nn.Linear(4, 2), torch.arange(12).view(3, 4).to(weight.dtype)
    set_tensor(stock, "weight", weight)
    set_tensor(stock, "bias", bias)
    for ours in replacements(stock):
        assert_close(ours(x), stock(x))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_model_quantized_by_torchao(patch_first, autocast, served):
    quantization = pytest.importorskip("torchao.quantization")
    stock, ours = tiny(), patch(tiny()) if patch_first else tiny()
    for model in stock, ours:
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    patch(ours)
    with torch.no_grad():
        exact = stock(IDS).logits
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            want, got = stock(IDS).logits, ours(IDS).logits
    assert got.dtype == want.dtype
    assert (got - exact).norm() < 2 * (want - exact).norm() + 1e-4
    assert "rms_norm_cpu" in served
    assert not any(name.startswith("linear") for name in served)


@pytest.mark.parametrize("make", LAYERS)
def test_meta_tensors(make, served):
    stock = make().to("meta")
    assert_layers_agree(stock, torch.ones(3, 4, device="meta"), autocast=False)
    served.clear()
    with contextlib.suppress(RuntimeError):  # some of torch's functions let devices mix
        patch(stock)(torch.ones(3, 4))
    assert not served


@pytest.mark.parametrize("make", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parametrization_runs_once_for_each_call(make, dtype):
    layer, reads = patch(make()), []
    parametrize.register_parametrization(layer, "weight", counter := torch.nn.Identity())
    counter.register_forward_hook(lambda *_: reads.append(1))
    with torch.autocast("cpu", torch.bfloat16):
        layer(torch.ones(3, 4, dtype=dtype))
    assert reads == [1]


def test_transposed_heads_are_served_and_keep_their_layout(served):
    x = torch.randn(2, 5, 3, 8).transpose(1, 2)
    assert_layers_agree(GemmaRMSNorm(8), x, autocast=False)
    assert served == {"rms_norm_cpu"}


@pytest.mark.parametrize("name", ["gelu", "gelu_pytorch_tanh"])
def test_a_gelu_whose_function_was_replaced(name):
    stock = Phi3MLP(Phi3Config(hidden_act=name, **SIZES))
    stock.activation_fn.act = torch.relu
    ours, x = patch(copy.deepcopy(stock)), torch.randn(8192, 4)
    assert_close(ours(x), stock(x))
    assert_close(ours.activation_fn(x), x.relu())


def test_the_argument_can_be_named(served):
    x = torch.randn(3, 4)
    assert_close(patch(LlamaRMSNorm(4))(hidden_states=x), LlamaRMSNorm(4)(x))
    assert_close(patch(torch.nn.LayerNorm(4))(input=x), torch.nn.LayerNorm(4)(x))
    assert served == {"rms_norm_cpu", "layer_norm_cpu"}
    with pytest.raises(TypeError, match="unexpected keyword argument 'x'"):
        patch(LlamaRMSNorm(4))(x=x)


@pytest.mark.parametrize("activation", ["silu", "gelu_new"])
def test_fx_traces_patched_layers(activation):
    mlp, x = LlamaMLP(LlamaConfig(hidden_act=activation, **SIZES)), torch.randn(3, 4)
    for stock in mlp, mlp.up_proj, LlamaRMSNorm(4):
        assert_close(torch.fx.symbolic_trace(patch(copy.deepcopy(stock)))(x), stock(x))
