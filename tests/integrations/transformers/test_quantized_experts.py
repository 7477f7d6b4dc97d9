"""`quantize` on layers of experts, against the stock code on the same rounded weights."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.27")

from kernel_loader import describe, patch, quantize, record_calls, unpatch  # noqa: E402
from kernel_loader.integrations.transformers.parts import experts_status  # noqa: E402
from tests.support import architectures  # noqa: E402
from tests.support.dropins import assert_near  # noqa: E402
from tests.support.replaying import never_too_slow  # noqa: E402, F401

OURS = {"quant_method": "kernel_loader"}
IDS = torch.tensor([[5, 9, 17, 33, 4]])
# Usual; transposed, with biases and its own gate; no gate and a norm.
FAMILIES = ["mixtral", "gpt_oss", "ergo"]


def quantized(family="mixtral", format="q8_0", **changes):
    model = architectures.tiny(family, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return quantize(model, format)


def experts_of(model):
    return next(layer for layer in model.modules() if experts_status(layer))


def logits(model):
    with torch.no_grad(), record_calls() as calls:
        out = model(IDS).logits
    assert calls.counts["grouped_linear_cpu"]
    return out


def routed(tokens):
    weights, ids = torch.rand(tokens, 3).topk(2)
    return torch.randn(tokens, 32), ids, weights


def assert_close(got, want):
    assert (got - want).norm() < 0.03 * want.norm()


def in_floats(model):
    return unpatch(copy.deepcopy(model).dequantize())


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family):
    model, stock = quantized(family), architectures.tiny(family)
    layer, rounded = experts_of(model), experts_of(in_floats(model))
    assert type(rounded) is type(experts_of(stock))
    assert_close(rounded.down_proj, experts_of(stock).down_proj)
    assert torch.equal(layer.down_proj, rounded.down_proj)
    assert not [p for p in layer.parameters() if p.dim() == 3]
    assert "grouped_linear" in experts_status(layer) and "in q8_0" in describe(model)
    (x, ids, weights), found = routed(7), []
    with torch.no_grad():
        assert_close(layer(x, ids, weights), rounded(x, ids, weights))
    for each in (layer, rounded):
        out = each(x.requires_grad_(), ids, weights.requires_grad_())
        found.append(torch.autograd.grad(out.square().sum(), (x, weights)))
    for got, want in zip(*found, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_it_is_copied_pickled_saved_and_loaded(family, tmp_path):
    model = quantized(family, "q4_0")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    other = quantized(family)
    other.load_state_dict(model.state_dict())
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded, other):
        assert torch.equal(logits(each), logits(model))
        assert "in q4_0" in experts_status(experts_of(each))
        assert experts_of(each).requires_grad_(True).down_proj.requires_grad
    assert not experts_of(model).down_proj.requires_grad


def test_calls_of_other_kinds():
    model = quantized()
    layer, (x, ids, weights) = experts_of(model), routed(3)
    want = layer(x, ids, weights)
    assert torch.equal(layer(x, top_k_weights=weights, top_k_index=ids), want)
    assert torch.equal(experts_of(unpatch(model))(x, ids, weights), want)
    zeros = {"down_blocks.weight": torch.zeros(4 * 32, 32)}
    assert not torch.func.functional_call(layer, zeros, (x, ids, weights)).any()
    weights[1, 1] = 0
    assert torch.equal(layer(x, ids.where(weights > 0, 4), weights), layer(x, ids, weights))
    with pytest.raises(IndexError, match="expert_ids holds 5"):
        layer(x, ids.where(weights > 0, 5), weights)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 32)
    assert_close(layer.bfloat16()(x.bfloat16(), ids, weights).float(), layer(x, ids, weights))


def test_a_write_is_refused():
    layer = experts_of(quantized())
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.down_proj[0].zero_()
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.down_proj = torch.nn.Parameter(torch.zeros(4, 32, 32))


def test_a_state_dict_with_float_experts_loads():
    """As earlier releases wrote them."""
    old, model = quantize(architectures.tiny("mixtral"), skip="experts"), quantized()
    assert "not quantized: it is in skip" in describe(old)
    model.load_state_dict(old.state_dict())
    assert torch.equal(logits(model), logits(old))


def test_a_matrix_that_fills_no_blocks_stays_in_floats():
    model = quantized("nemotron_h", moe_intermediate_size=64, hidden_size=48)
    assert "not quantized: its 48" in next(
        r for r in describe(model).splitlines() if "Experts" in r
    )
    model = quantize(architectures.tiny("mixtral"), skip="gate_up_blocks")
    layer, inputs = experts_of(model), routed(3)
    assert layer.down_blocks.format == "q8_0" and "gate_up_proj" in layer._parameters
    assert_close(layer(*inputs), experts_of(in_floats(model))(*inputs))


def test_a_dropped_layer_is_freed_at_once():
    layer = copy.deepcopy(experts_of(quantized()))
    gc.disable()
    try:
        blocks, layer = weakref.ref(layer.down_blocks), None
        assert blocks() is None
    finally:
        gc.enable()


@pytest.mark.usefixtures("never_too_slow")
@pytest.mark.parametrize("prepare", [patch, quantize])
def test_steps_are_replayed(prepare):
    model, plain = (prepare(architectures.tiny("granitemoe"), replay=r) for r in (None, False))
    settings = dict(min_new_tokens=10, max_new_tokens=10, do_sample=False)
    settings.update(output_logits=True, return_dict_in_generate=True)
    got, want = (torch.cat(each.generate(IDS, **settings).logits) for each in (model, plain))
    assert torch.equal(got, want)
    assert "replayed, for 1 kind" in describe(model)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_quantizing_while_loading_gives_the_same_model(family, tmp_path):
    (model := architectures.tiny(family, "kernel_loader")).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=OURS)
    assert "in q8_0" in experts_status(experts_of(loaded))
    assert torch.equal(logits(pickle.loads(pickle.dumps(loaded))), logits(quantize(model)))


def test_gpt_oss_keeps_its_mxfp4_blocks(tmp_path):
    from safetensors.torch import save_file

    model = architectures.tiny("gpt_oss", hidden_size=64)
    state = model.state_dict()
    for key in [key for key in state if key.endswith("_proj")]:
        experts, inputs, outputs = state.pop(key).shape
        shape = experts, outputs, inputs // 32
        state[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        state[f"{key}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    save_file(state, tmp_path / "model.safetensors")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)

    def load(settings):
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(tmp_path, quantization_config=settings, dtype=torch.float32)

    stock = load(transformers.Mxfp4Config(dequantize=True))
    packed, skipped = load(OURS), load(OURS | {"skip": ["experts"]})
    for name in ("gate_up_proj", "down_proj"):
        for each in (packed, skipped):
            assert torch.equal(getattr(experts_of(each), name), getattr(experts_of(stock), name))
    assert "in mxfp4" in experts_status(experts_of(packed))
    assert "in mxfp4" in experts_status(experts_of(quantize(stock)))
    assert torch.equal(logits(packed), logits(stock))


@pytest.mark.parametrize("choices", [1, 2])
def test_llama_4_runs_only_the_chosen_experts(choices):
    stock = architectures.tiny("llama4_text", num_experts_per_tok=choices)
    model, x = patch(copy.deepcopy(stock)), torch.randn(2, 3, 32)
    with record_calls() as calls:
        got = architectures.gradients(model)
    assert calls.counts["moe_dispatch_cpu"]
    assert_near(got, architectures.gradients(stock), tolerance=1e-4)
    want = stock.model.layers[0].feed_forward(x)[0]
    for change in (quantize, unpatch):
        assert_close(change(model).model.layers[0].feed_forward(x)[0], want)


@pytest.mark.slow
def test_it_compiles_whole():
    layer, inputs = experts_of(quantized()), routed(5)
    torch.compiler.reset()
    with torch.no_grad():
        got = torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs)
        assert_close(got, layer(*inputs))


@pytest.mark.slow
def test_lora_on_experts_brings_their_floats_back():
    peft = pytest.importorskip("peft")
    model, settings = quantized(), dict(r=2, target_modules=[], init_lora_weights=False)
    names = ["layers.0.mlp.experts.gate_up_proj", "layers.0.mlp.experts.down_proj"]
    peft.get_peft_model(model, peft.LoraConfig(target_parameters=names, **settings))
    model(IDS, labels=IDS).loss.backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 4 and all("lora" in n and p.grad.any() for n, p in trained.items())
    assert "in q8_0" in experts_status(model.model.layers[1].mlp.experts)
