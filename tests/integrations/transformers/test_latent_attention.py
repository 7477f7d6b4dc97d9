"""Models that cache latents decode on them as they are."""

import copy

import pytest
import torch
import transformers

from kernel_loader import patch, quantize, record_calls
from kernel_loader.integrations.transformers.layers.latent import _hands_on
from tests.support.patching import IDS, tiny
from tests.support.replaying import counting_replays, never_too_slow, twins  # noqa: F401

SIZES = dict(
    num_key_value_heads=4,
    q_lora_rank=32,
    kv_lora_rank=32,
    qk_nope_head_dim=12,
    qk_rope_head_dim=8,
    v_head_dim=10,
)
PADDING = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
OURS = "latent_attention_cpu"


def latent_model(family="deepseek_v3"):
    return tiny(family, **SIZES, first_k_dense_replace=1)


def logits(model, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    found = model.generate(
        IDS, attention_mask=PADDING, min_new_tokens=8, max_new_tokens=8, **options
    )
    return torch.stack(found.logits)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "minicpm3"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_steps_give_the_stock_logits(family, cache):
    model = latent_model(family)
    expected = logits(copy.deepcopy(model).double())
    with record_calls() as calls:
        found = logits(patch(model), cache_implementation=cache, disable_compile=True)
    assert calls.counts[OURS] >= 7
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("prepare", [patch, quantize])
def test_steps_are_replayed(prepare):
    replaying, eager = twins(latent_model(), prepare)
    with counting_replays() as replays:
        found = logits(replaying)
    with record_calls() as calls:
        assert torch.equal(found, logits(eager))
    assert len(replays) >= 3 and calls.counts[OURS] == 7


def step(model, **options):
    cache = transformers.DynamicCache(config=model.config)
    model(IDS[:, :6], cache=cache)
    with record_calls() as calls:
        return model(IDS[:, 6:], cache=cache, **options), calls.counts[OURS]


@pytest.mark.parametrize("reason", ["nothing", "weights", "gradients", "a hook"])
def test_several_tokens_stay_latent_unless_their_keys_are_needed(reason):
    stock, options = latent_model(), {"output_attentions": reason == "weights"}
    stock.set_attn_implementation("eager")
    model = patch(latent_model())
    for each in (stock, model) if reason == "a hook" else ():
        each.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, x, out: 2 * out)
    with torch.set_grad_enabled(reason == "gradients"):
        (found, calls), (expected, _) = step(model, **options), step(stock, **options)
    assert calls == (reason == "nothing")
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(found.attentions, expected.attentions)


def test_a_layer_that_uses_its_keys_itself_is_not_recognised():
    def hands_on(self, q, attention_interface):
        keys, values = self.expand_kv(q, q)
        return attention_interface(self, q, keys, values, keys.shape[2])

    def scales(self, q, attention_interface):
        keys, values = self.expand_kv(q, q)
        keys = 2 * keys
        return attention_interface(self, q, keys, values)

    assert _hands_on(hands_on) and not _hands_on(scales)
