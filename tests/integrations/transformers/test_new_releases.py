"""Releases of transformers that lack a name which we use, or that add an argument."""

import importlib
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

import kernel_loader.integrations.transformers as integration  # noqa: E402
from kernel_loader import record_calls  # noqa: E402
from kernel_loader.integrations.transformers import describe, patch, register, unpatch  # noqa: E402
from kernel_loader.integrations.transformers.attention import choice, function, masks  # noqa: E402
from kernel_loader.integrations.transformers.batching import admission  # noqa: E402
from tests.support import architectures  # noqa: E402
from tests.support import language_models as lm  # noqa: E402
from tests.support.dropins import OURS, assert_near  # noqa: E402
from tests.support.new_transformers import told, without  # noqa: E402

pytestmark = pytest.mark.usefixtures("registry")
HERE = "kernel_loader.integrations.transformers"
BATCHING = "transformers.generation.continuous_batching"


def ours(*modules):
    return [f"{HERE}.{module}" for module in modules]


def extensions(run, model):
    with record_calls() as calls:
        return run(model), set(calls.counts)


@pytest.mark.parametrize(
    "name",
    [
        "transformers.masking_utils:remap_positions_for_packed_sequence",
        "transformers:PreTrainedModel._can_set_attn_implementation",
    ],
)
def test_attention_steps_aside(name):
    model = architectures.tiny("llama")
    want = architectures.padded(model)
    with without(name, ours("attention.masks", "attention.function")), told("own attention"):
        got, ran = extensions(architectures.padded, patch(model))
        loaded = architectures.tiny("llama", "kernel_loader")
    assert_near(got, want, 1e-4)
    assert OURS not in ran and "rms_norm_cpu" in ran
    assert loaded.config._attn_implementation == "sdpa"


def test_experts_step_aside_and_only_their_users_are_told():
    model = architectures.tiny("qwen3_moe")
    want = architectures.forward(model)
    with without("transformers.integrations.moe:_default_apply_gate", ours("experts.switch")):
        with told():
            patch(architectures.tiny("llama"))
        with told("mixture-of-experts layers keep transformers' own code"):
            got, ran = extensions(architectures.forward, patch(model))
        assert "does not fit this release" in describe(model)
        assert torch.equal(architectures.forward(unpatch(model)), want)
    assert_near(got, want, 1e-4)
    assert OURS in ran and "moe_combine_cpu" not in ran


def test_the_fused_loss_steps_aside():
    model, ids = architectures.tiny("llama"), lm.batch()["input_ids"]
    want = model(ids, labels=ids)
    with without("transformers.utils:ModelOutput", ours("loss.fuse")), told("loss is not fused"):
        got = patch(model, fused_loss=True)(ids, labels=ids)
    assert_near(got.loss, want.loss)
    assert_near(got.logits, want.logits, 1e-4)


def manager_of(model, **others):
    settings = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    kind = importlib.import_module(BATCHING).ContinuousBatchingManager
    return kind(model, transformers.GenerationConfig(), settings, **others)


def test_continuous_batching_steps_aside_when_it_is_used():
    parts = ours("batching.trial", "batching.continuous")
    with without(f"{BATCHING}.cache:HookedDummyCache", parts):
        with told():
            model = patch(architectures.tiny("llama"))
        with told("continuous batching runs on transformers' attention"):
            manager = manager_of(model)
    assert model.config._attn_implementation == "sdpa"
    assert manager._original_attn_impl == {"": "kernel_loader"}


def test_attention_serves_with_no_continuous_batching_at_all():
    model = architectures.tiny("llama")
    gone = without(f"{BATCHING}:ContinuousBatchingManager", ours("batching.admission"))
    with gone, told("continuous batching needs another attention"):
        assert OURS in extensions(architectures.forward, patch(model))[1]


def test_what_cannot_step_aside_says_why():
    importlib.import_module(f"{HERE}.gguf.model")
    parts = [name for name in sys.modules if name.startswith(f"{HERE}.gguf.")]
    gone = without("transformers.modeling_rope_utils:ROPE_INIT_FUNCTIONS", parts)
    with gone, pytest.raises(ImportError, match=r"from_gguf is not available.*ROPE_INIT"):
        integration.from_gguf(__file__)


@pytest.mark.slow
def test_the_integration_imports_and_serves_without_any_optional_part():
    program = f"""
import sys, torch, transformers, kernel_loader
config = transformers.LlamaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
model = transformers.LlamaForCausalLM(config)
for gone in ("generation.continuous_batching", "integrations.moe", "integrations.gguf",
             "integrations.ggml", "utils.output_capturing"):
    sys.modules["transformers." + gone] = None
from {HERE} import patch
with kernel_loader.record_calls() as calls:
    patch(model)(torch.ones(1, 3, dtype=torch.long))
assert "{OURS}" in calls.counts
"""  # noqa: E501
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("attention", ["sdpa", "kernel_loader"])
def test_wrappers_pass_new_arguments_on(monkeypatch, attention):
    register()
    seen = []

    def extended(module, name):
        stock = getattr(module, name)

        def newer(*args, novelty=None, **keywords):
            seen.append(novelty)
            return stock(*args, **keywords)

        newer.__wrapped__ = stock
        monkeypatch.setattr(module, name, newer)

    model = architectures.tiny("llama", attention)
    extended(choice, "_stock_choice")
    assert model.get_correct_attn_implementation(attention, False, novelty=1) == attention
    extended(admission, "_stock_init")
    manager = manager_of(model, novelty=2)
    extended(admission, "_stock_switch")
    manager.switch_to_cb_friendly_attn(model, novelty=3)
    assert seen == [1, 2] + [3] * (attention == "sdpa")  # on ours there is nothing to switch


def test_a_new_argument_of_the_mask_is_honoured(monkeypatch):
    stock = transformers.masking_utils.sdpa_mask

    def newer(*, hides=None, **given):
        return stock(**given) & (torch.arange(9) != hides)

    monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", newer)
    mask = masks.make_mask(
        batch_size=1, q_length=9, kv_length=9, allow_is_causal_skip=False, hides=3
    )
    q, visible = torch.randn(1, 2, 9, 8), torch.ones(9, 9).tril().index_fill(1, torch.tensor(3), 0)
    want = torch.nn.functional.scaled_dot_product_attention(q, q, q, visible.bool())
    assert_near(function.attention(None, q, q, q, mask, novelty=1)[0].transpose(1, 2), want)


def test_an_old_release_is_refused(monkeypatch):
    monkeypatch.setattr(integration.probing.transformers, "__version__", "5.0.0")
    with pytest.raises(ImportError, match=r"needs transformers 5\.27 or later, but 5\.0\.0"):
        importlib.reload(integration)


@pytest.mark.parametrize(("version", "warnings"), [("5.27.9", []), ("99.1.0.dev0", ["is newer"])])
def test_an_untested_release_is_told_of_once(monkeypatch, version, warnings):
    monkeypatch.setattr(integration.probing.transformers, "__version__", version)
    with told(*warnings):
        importlib.reload(integration)
        importlib.reload(integration)
