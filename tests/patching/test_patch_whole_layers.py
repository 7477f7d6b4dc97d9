"""What `patch` fuses across layers, and that it steps back for whatever would notice."""

import copy
import functools
import pickle
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from kernel_loader import record_calls
from tests.support.operators import Operators

transformers = pytest.importorskip("transformers")

from transformers import activations, models  # noqa: E402

from kernel_loader.integrations.transformers import describe, patch, quantize, unpatch  # noqa: E402

IDS = torch.arange(1, 9).view(2, 4)  # few enough rows for our product on every CPU
CLOSE = {"atol": 2e-5, "rtol": 1e-4}
SIZES = dict(vocab_size=32, hidden_size=64, intermediate_size=96, num_hidden_layers=1)
HEADS = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=16, pad_token_id=0)


def tiny(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **HEADS, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model


def ops_of(calls):
    return Counter(name.rpartition("_")[0] for name in Counter(calls.counts).elements())


def run(model, **given):
    with torch.no_grad(), record_calls() as calls:
        return model(IDS, **given).last_hidden_state, ops_of(calls)


DECODER = dict(fused_linear=4, rms_norm=2, add_rms_norm=1, rotary_embedding=2, flash_attention=1)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", dict(attention_bias=True, mlp_bias=True), DECODER),
        ("llama", dict(hidden_act="gelu"), DECODER),
        ("qwen3", {}, DECODER | {"rms_norm": 4}),
        ("gemma2", {}, dict(fused_linear=4, rms_norm=5, rotary_embedding=2, flash_attention=1)),
        ("bert", {}, dict(linear=1, fused_linear=4, layer_norm=3, flash_attention=1)),
        (
            "bert",
            dict(hidden_act="relu"),
            dict(linear=1, fused_linear=4, layer_norm=3, flash_attention=1),
        ),
    ],
)
def test_inference_takes_few_calls(family, settings, expected):
    want = run(tiny(family, **settings))[0]
    model = patch(tiny(family, **settings))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        got, ops = run(each)
        assert_close(got, want, **CLOSE)
        assert ops == expected
    assert run(unpatch(model))[1] == {}


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("make", [patch, quantize])
def test_a_profiler_or_a_dispatch_mode_sees_the_same_ops(family, make):
    model = make(tiny(family))
    want, ops = run(model)
    with torch.profiler.profile() as profile:
        assert_close(run(model), (want, ops), atol=0, rtol=0)
    with Operators() as seen:
        assert_close(run(model), (want, ops), atol=0, rtol=0)
    events = [event.name for event in profile.events()]
    for op in ("fused_linear", "rotary_embedding"):
        assert sum(name.startswith(op) for name in seen.names) == ops[op]
        assert sum(name.startswith(f"kernel_loader::{op}") for name in events) == ops[op]


def test_a_selective_checkpoint_finds_the_same_steps_again():
    def gradients(model):
        saving = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: True)
        model.gradient_checkpointing_enable(dict(use_reentrant=False, context_fn=saving))
        model.train()(IDS, use_cache=False).last_hidden_state.sin().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(gradients(patch(tiny("llama"))), gradients(tiny("llama")), atol=2e-4, rtol=1e-4)


def test_quantized_layers_are_fused_alike():
    model = quantize(tiny("llama"))
    got, ops = run(model)
    assert (ops["fused_linear"], ops["linear"]) == (4, 0)
    assert (got - model(IDS).last_hidden_state).norm() < 0.01 * got.norm()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_runs_rotary_and_the_residual_on_kernels(checkpointed):
    def gradients(model):
        if checkpointed:
            model.gradient_checkpointing_enable()
        model.train()(IDS, use_cache=False).last_hidden_state.sin().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    with record_calls() as calls:
        got = gradients(patch(tiny("llama")))
    assert_close(got, gradients(tiny("llama")), atol=2e-4, rtol=1e-4)
    assert (
        ops_of(calls)["rotary_embedding"]
        == 2 * ops_of(calls)["add_rms_norm"]
        == 2 + 2 * checkpointed
    )


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_hook_on_any_layer_runs_and_counts(family):
    def halved(layer, inputs, output):
        return output / 2 if isinstance(output, torch.Tensor) else None

    stock, ours = tiny(family), patch(tiny(family))
    for pair in zip(stock.modules(), ours.modules(), strict=True):
        hooks = [layer.register_forward_hook(halved) for layer in pair]
        assert_close(run(ours)[0], run(stock)[0], **CLOSE)
        for hook in hooks:
            hook.remove()
    with torch.nn.modules.module.register_module_forward_hook(halved):
        assert_close(run(ours)[0], run(stock)[0], **CLOSE)


def test_it_follows_new_weights_dtypes_and_dropout():
    stock, ours = tiny("bert"), patch(tiny("bert"))
    run(ours)
    for model in (stock, ours):
        model.encoder.layer[0].attention.self.key.weight.data = torch.eye(64)
        model.encoder.layer[0].output.dropout = torch.nn.Dropout(1.0)
        model.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.Tanh()
    assert_close(run(ours)[0], run(stock)[0], **CLOSE)
    assert_close(run(ours.double())[0], run(stock.double())[0])
    ours.float().encoder.layer[0].attention.self.key.half()
    with pytest.raises(RuntimeError, match="dtype"):
        run(ours)


def test_another_rotary_function_or_table_is_honoured(monkeypatch):
    stock, ours = tiny("llama"), patch(tiny("llama"))
    x, tables = torch.randn(2, 7, 64), (torch.randn(1, 7, 16), torch.randn(1, 7, 16))
    got, want = (m.layers[0].self_attn(x, tables)[0] for m in (ours, stock))
    assert_close(got, want, **CLOSE)
    monkeypatch.setattr(models.llama.modeling_llama, "apply_rotary_pos_emb", lambda *a: a[:2])
    assert_close(run(ours)[0], run(stock)[0], **CLOSE)


def test_the_loader_still_chooses(monkeypatch):
    from kernel_loader._dispatch import ops as _ops

    monkeypatch.setenv("KERNEL_LOADER_DISABLE", "*linear_cpu")
    _ops.forget()
    try:
        with torch.no_grad(), record_calls() as calls:
            patch(tiny("llama"))(IDS)
    finally:
        _ops.forget()
    assert "linear_cpu" not in calls.counts
    assert ops_of(calls)["linear"] == 7


CONFIG = SimpleNamespace(
    **SIZES, mlp_bias=True, mlp_dropout=0.0, hidden_act="silu", hidden_activation="gelu"
)


def family(name):
    return getattr(getattr(models, name), f"modeling_{name}")


@pytest.mark.parametrize(
    ("make", "inputs", "ops"),
    [
        (lambda: family("falcon").FalconLinear(64, 8), 1, {"linear"}),
        (lambda: family("gemma4").Gemma4RMSNorm(64), 1, {"rms_norm"}),
        (lambda: family("gemma4").Gemma4RMSNorm(64, with_scale=False), 1, {"rms_norm"}),
        (lambda: family("cohere").CohereLayerNorm(64), 1, {"layer_norm"}),
        (lambda: family("qwen3_next").Qwen3NextRMSNormGated(64), 2, {"rms_norm", "silu_and_mul"}),
        (lambda: family("mamba2").Mamba2RMSNormGated(64, 64), 2, {"rms_norm", "silu_and_mul"}),
        (lambda: family("mamba2").Mamba2RMSNormGated(64, 16), 2, {"rms_norm", "silu_and_mul"}),
        (lambda: family("modernbert").ModernBertMLP(CONFIG), 1, {"linear", "gelu_and_mul"}),
        (lambda: family("llama4").Llama4TextMLP(CONFIG), 1, {"linear", "silu_and_mul"}),
        (torch.nn.GELU, 1, {"gelu_and_mul"}),
        (lambda: torch.nn.GELU("tanh"), 1, {"gelu_and_mul"}),
        (activations.QuickGELUActivation, 1, {"silu_and_mul"}),
    ],
)
def test_each_kind_of_layer(make, inputs, ops):
    stock = make()
    for parameter in stock.parameters():
        parameter.data = torch.randn_like(parameter) * 0.2
    ours, given = patch(copy.deepcopy(stock)), torch.randn(inputs, 2, 3, 64, requires_grad=True)
    with record_calls() as calls:
        got = ours(*given)
    want = stock.double()(*given.double()).float()
    assert ops_of(calls).keys() == ops
    assert_close(got, want, **CLOSE)
    assert_close(*(torch.autograd.grad(out.sin().sum(), given) for out in (got, want)), **CLOSE)
    with torch.no_grad():
        assert_close(ours(*given), want, **CLOSE)


def test_describe_tells_what_runs_and_why_not():
    class Own(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(min=0)

    model = tiny("llama")
    assert re.search(r"Linear +7 +left alone: the model is not patched", describe(model))
    model.layers[0].mlp.up_proj = Own(64, 96)
    assert patch(pipeline := SimpleNamespace(model=model)) is pipeline
    for row in (
        "Linear +6 +linear",
        "Own +1 +left alone: its code uses a tensor's clamp",
        "LlamaAttention +1 +rotary_embedding, linear; flash_attention",
        "LlamaRMSNorm +3 +rms_norm",
        "Embedding +1 +left alone: we have no kernel",
    ):
        assert re.search(row, describe(pipeline))
    assert re.search("6 +quantized_linear, in q8_0", describe(quantize(model)))


def test_describe_has_layers_that_compute_with_no_weight_of_their_own():
    table = describe(patch(tiny("lfm2", layer_types=["conv"])))
    assert re.search("Lfm2MLP +1 +fused_linear, silu_and_mul", table)
    assert re.search("Lfm2ShortConv +1 +causal_conv1d", table)
