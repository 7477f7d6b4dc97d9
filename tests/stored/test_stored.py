"""What each release wrote still opens. A folder is named for the commit that wrote it."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import KernelLoader, QuantizedWeight, SeqLenInfo, nn, optim, record_calls
from kernel_loader._dispatch.tuning import store

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/kernels.pt"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def opened(release, name):
    if not (release / f"{name}.pt").exists():
        pytest.skip("this release stored no such thing")
    return torch.load(release / f"{name}.pt", weights_only=False)


def test_kernels_open_with_their_settings(release):
    stored, x = opened(release, "kernels"), torch.arange(48.0).cos().view(2, 3, 2, 4)
    assert stored["op"].select(x, x, x) == "flash_attention_cpu"
    assert stored["preferring"].select(x, x, x) == "flash_attention_sdpa"
    assert stored["extension"].select(x) == "rms_norm_reference"
    assert_close(stored["op"](x, x, x), stored["preferring"](x, x, x))


def test_sequence_lengths_open(release):
    stored, x = opened(release, "kernels"), torch.arange(48.0).cos().view(2, 3, 2, 4)
    attention, tokens = stored["op"], x.flatten(0, 1)[1:]
    want = attention(tokens, tokens, tokens, SeqLenInfo.from_lengths([2, 3]))
    assert_close(attention(tokens, tokens, tokens, stored["packed"]), want)
    assert_close(attention(x, x, x, stored["padded"]).flatten(0, 1)[1:], want)


def test_layers_open(release):
    stored = opened(release, "layers")
    assert [type(layer) for layer in stored["model"]] == [nn.Linear, nn.LayerNorm, nn.RMSNorm]
    assert_close(stored["model"](stored["x"]), stored["out"])


def test_a_patched_model_opens_patched_and_can_be_unpatched(release):
    pytest.importorskip("transformers")
    from kernel_loader.integrations.transformers import unpatch

    stored = opened(release, "patched_model")
    model, tokens = stored["model"], stored["tokens"]
    for attention, stock in (("kernel_loader", False), ("sdpa", True)):
        assert model.config._attn_implementation == attention
        assert (type(model.lm_head) is torch.nn.Linear) == stock
        found = model(tokens, labels=tokens)
        assert_close([found.logits, found.loss], stored["out"])
        unpatch(model)


def assert_same_logits(stored, model, *ops):
    with torch.no_grad(), record_calls() as calls:
        assert_close(model(stored["tokens"]).logits, stored["logits"], atol=2e-5, rtol=1e-5)
    assert {*ops} <= {name.rpartition("_")[0] for name in calls.counts}


def test_models_open_with_their_attention_experts_and_fused_loss(release):
    pytest.importorskip("transformers")
    stored = opened(release, "other_models")
    for name, each in stored.items():
        ops = ["flash_attention", *["moe_combine"] * (name == "experts")]
        assert_same_logits(each, each["model"], *ops)
    model, tokens = stored["fused_loss"]["model"], stored["fused_loss"]["tokens"]
    with record_calls() as calls:
        model.train()(tokens, labels=tokens)
    assert "linear_cross_entropy_cpu" in calls.counts


def test_quantized_models_open_as_pickles_checkpoints_and_state_dicts(release):
    transformers = pytest.importorskip("transformers")
    from kernel_loader.integrations.transformers import quantize

    stored = opened(release, "quantized_models")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(release / "checkpoint")
    config = transformers.AutoConfig.from_pretrained(release / "checkpoint")
    del config.quantization_config
    fresh = quantize(transformers.AutoModelForCausalLM.from_config(config).eval())
    fresh.load_state_dict(stored["state"])
    for model in (stored["tied"]["model"], loaded, fresh):
        assert model.model.embed_tokens.format == "q8_0"
        assert_same_logits(stored["tied"], model, "flash_attention")
    assert_same_logits(stored["transposed"], stored["transposed"]["model"], "flash_attention")


@pytest.mark.parametrize("name", ["mixture", "t5"])
def test_weights_that_a_release_left_in_floats_open_as_floats(release, name):
    pytest.importorskip("transformers")
    from kernel_loader import quantize
    from kernel_loader.integrations.transformers.model_class import stock_class

    stored = opened(release, "partly_quantized")[name]
    kind = stock_class(stored["model"])
    config = kind.config_class.from_pretrained(release / name)
    del config.quantization_config
    fresh = quantize(kind(config).eval())
    fresh.load_state_dict(stored["state"])
    for model in (stored["model"], kind.from_pretrained(release / name), fresh):
        assert_close(model.state_dict(), stored["state"], rtol=0, atol=0)
        with torch.no_grad():
            assert_close(model(**stored["given"]).logits, stored["logits"], atol=2e-5, rtol=1e-5)


def test_quantized_weights_and_layers_open(release):
    stored = opened(release, "quantized_layer")
    assert torch.equal(stored["weight"].dequantize(), stored["values"])
    fresh = nn.QuantizedLinear(QuantizedWeight.quantize(torch.zeros(5, 32), "q4_0"), torch.zeros(5))
    fresh.load_state_dict(stored["state"])
    for layer in (stored["layer"], fresh):
        assert_close(layer(stored["x"]), stored["out"])


def test_a_diffusers_layer_opens_enabled_with_its_loader(release):
    from kernel_loader.integrations.diffusers import disable

    stored = opened(release, "diffusers_layer")
    for served in (["flash_attention_sdpa"], []):
        with record_calls() as calls:
            assert_close(stored["layer"](stored["x"]), stored["out"])
        assert [name for name in calls.counts if "attention" in name] == served
        disable(stored["layer"])


@pytest.mark.parametrize("form", ["state", "whole"])
def test_optimizers_go_on_where_they_stopped(release, form):
    for run in opened(release, "optimizers").values():
        optimizer = run["whole"]
        if form == "state":
            optimizer = getattr(optim, run["kind"])([p.requires_grad_() for p in run["params"]])
            optimizer.load_state_dict(run["state"])
        params = optimizer.param_groups[0]["params"]
        for param, grad in zip(params, run["grads"], strict=True):
            param.grad = grad
        optimizer.step()
        assert_close(params, run["after"])


def test_a_tuning_file_is_read_whole_and_followed(release, tmp_path, monkeypatch):
    content = json.loads((release / "tuning.json").read_text())
    monkeypatch.setattr(store, "tuning_folder", lambda: str(tmp_path))
    monkeypatch.setenv("KERNEL_LOADER_TUNING", "1")
    content["machine"] |= store.machine_key()  # times hold only where they were taken
    for measurement in content["measurements"]:
        if (measurement["size"], measurement["features"]) == ("small", ["backward"]):
            measurement["entrants"][0]["seconds"] = 1.0
    (tmp_path / "named by its release.json").write_text(json.dumps(content))

    assert len(store.find().tuning.measurements) == len(content["measurements"])
    kernel, x = KernelLoader().load("rms_norm"), torch.ones(2, 8, requires_grad=True)
    assert kernel.select(x) == "rms_norm_reference"
    assert kernel.select(x.expand(2000, 2, 8)) == "rms_norm_cpu"
