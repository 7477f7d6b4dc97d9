"""`attn_implementation="kernel_loader"` against eager attention, on tiny random models."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from kernel_loader.integrations.transformers import patch, register  # noqa: E402
from kernel_loader.integrations.transformers.attention.function import attention  # noqa: E402
from kernel_loader.integrations.transformers.attention.masks import make_mask  # noqa: E402
from tests.support import architectures  # noqa: E402
from tests.support import language_models as lm  # noqa: E402
from tests.support.dropins import OURS, assert_near, assert_same_gradients  # noqa: E402

FAMILIES = ["llama", "mistral", "gemma2", "gpt_oss"]


def built(kind, config, attn_implementation="eager"):
    register()
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation=attn_implementation).eval()


@pytest.mark.parametrize("run", lm.DECODER_RUNS)
@pytest.mark.parametrize("family", FAMILIES)
def test_decoders_match_eager(served, family, run):
    lm.assert_matches_eager(lm.tiny(family), lm.DECODER_RUNS[run], served)


@pytest.mark.parametrize("family", FAMILIES)
def test_autocast(served, family):
    lm.assert_autocast_is_no_worse_than_eager(lm.tiny(family), served)


@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_an_encoder_gets_one_row_of_padding(served, padding):
    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=4, num_hidden_layers=1)
    config = transformers.BertConfig(vocab_size=64, initializer_range=0.3, **sizes)
    lm.assert_matches_eager(built(transformers.AutoModel, config), lm.forward(padding), served)
    mask = served[0].options.get("attn_mask")
    assert mask is None if padding is None else mask.shape == (2, 1, 1, lm.LENGTH)


@pytest.mark.parametrize("run", ["dynamic cache", "static cache", "training"])
def test_position_bias(served, run):
    sizes = dict(d_model=32, d_kv=8, d_ff=32, num_heads=4, num_layers=2)
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    model = built(transformers.AutoModelForSeq2SeqLM, config)
    lm.assert_matches_eager(model, lm.DECODER_RUNS[run], served)


@pytest.mark.parametrize("run", ["logits_to_keep", "static cache"])
@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma4_unified_text"])
def test_layers_that_get_only_the_last_queries(served, model_type, run):
    model = architectures.tiny(model_type)
    want = architectures.RUNS[run](model)
    assert_near(architectures.RUNS[run](patch(model)), want, 1e-4)
    calls = [call for call in served if call.extension == OURS]
    # The last layer attends to all the keys, and is told so without a mask.
    assert calls[3].args[1].shape[1] == architectures.LENGTH and "attn_mask" not in calls[3].options


@pytest.mark.parametrize(
    ("model_type", "run"), [("paligemma", "forward"), ("bert", "static cache")]
)
def test_a_causal_mask_binds_layers_that_are_not_causal(model_type, run):
    model = architectures.tiny(model_type)
    want = architectures.RUNS[run](model)
    assert_near(architectures.RUNS[run](patch(model)), want, 1e-4)


@pytest.mark.parametrize("rows", [slice(4, None), slice(0, 5), slice(2, 7), slice(0, None, 2)])
def test_some_rows_of_a_mask(rows):
    mask = make_mask(batch_size=1, q_length=9, kv_length=9, allow_is_causal_skip=False)[:, :, rows]
    q, k = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 9, 8)
    want = torch.nn.functional.scaled_dot_product_attention(q, k, k, mask)
    assert_near(attention(None, q, k, k, mask)[0].transpose(1, 2), want)


def test_a_sink_for_each_query():
    inputs = [torch.randn(2, 3, 5, size, requires_grad=True) for size in (8, 8, 8, 1)]
    q, k, v, sinks = (x.double() for x in inputs)
    want = torch.cat([q @ k.mT * 8**-0.5, sinks], -1).softmax(-1)[..., :-1] @ v
    got = attention(None, *inputs[:3], is_causal=False, sinks=inputs[3])[0].transpose(1, 2)
    assert_near(got, want)
    assert_same_gradients(got, want, inputs)


def test_no_dropout_in_evaluation():
    q, layer = torch.randn(1, 2, 3, 8), torch.nn.Identity().eval()
    assert torch.equal(attention(layer, q, q, q, dropout=0.5)[0], attention(layer, q, q, q)[0])


def test_a_sliding_window_reaches_the_kernel_without_a_mask(served):
    lm.both_ways(lm.tiny("mistral"), lm.forward(None, torch.inference_mode), served)
    assert all(c.options["window"] == (4, 0) and "attn_mask" not in c.options for c in served)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("q_offset", "kv_offset", "keys"), [(0, 0, 600), (0, 0, 900), (70, 31, 639)]
)
def test_a_long_band_equals_the_mask_of_transformers(padded, q_offset, kv_offset, keys):
    masks = transformers.masking_utils
    given = dict(batch_size=2, q_length=600, kv_length=keys, q_offset=q_offset, kv_offset=kv_offset)
    given.update(mask_function=masks.sliding_window_causal_mask_function(40), local_size=40)
    given.update(attention_mask=torch.rand(2, q_offset + 600) > (0.2 if padded else -1))
    mask = make_mask(**given)
    assert torch.equal(mask, masks.sdpa_mask(**given))
    q, k = torch.randn(2, 1, 600, 8), torch.randn(2, 1, keys, 8)
    noted, read = (attention(None, q, k, k, either)[0] for either in (mask, mask.clone()))
    assert_near(noted, read)


def test_the_empty_tail_of_a_static_cache_never_reaches_the_kernel(served):
    run = lm.generate(None, cache_implementation="static", max_cache_len=500)
    lm.both_ways(lm.tiny("llama", num_hidden_layers=1), run, served)
    assert [call.args[1].shape[1] for call in served] == list(range(lm.LENGTH, lm.LENGTH + 5))


@torch.inference_mode()
def test_a_mask_that_is_changed_in_place_is_read_again(served):
    model = lm.tiny("mistral")
    model.set_attn_implementation("kernel_loader")
    embeddings, q = torch.zeros(1, 9, 32), torch.randn(1, 2, 9, 8)
    make = transformers.masking_utils.create_sliding_window_causal_mask
    mask = make(model.config, embeddings, None, None)
    mask[..., 0] = True
    want = torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)
    assert_near(attention(model, q, q, q, mask)[0].transpose(1, 2), want)


def test_dropout_is_applied_in_training(served):
    model = lm.tiny("llama", attention_dropout=0.25).train()
    model.set_attn_implementation("kernel_loader")
    model(**lm.batch())
    assert [(call.extension, call.options["dropout_p"]) for call in served] == [(OURS, 0.25)] * 2


def test_compiles_whole():
    model = lm.tiny("mistral", num_hidden_layers=1)
    (want,) = lm.forward("left")(model)
    model.set_attn_implementation("kernel_loader")
    (got,) = lm.forward("left")(torch.compile(model, fullgraph=True, backend="eager"))
    assert_near(got, want)


@pytest.mark.parametrize("padding", [None, "left"])
def test_a_model_with_its_own_attention_stays_right_and_says_so(registry, padding):
    sizes = dict(vocab_size=64, hidden_size=32, n_head=4, n_layer=1, initializer_range=0.3)
    ours, eager = (
        built(transformers.AutoModelForCausalLM, transformers.BloomConfig(**sizes), name)
        for name in ("kernel_loader", "eager")
    )
    with pytest.warns(UserWarning, match="BloomConfig compute attention themselves"):
        (got,) = lm.forward(padding)(ours)
    assert torch.equal(got, lm.forward(padding)(eager)[0])


@pytest.mark.filterwarnings("ignore:.*PegasusXEncoder compute attention themselves")
def test_a_model_that_has_no_sdpa_gets_eager_masks(served):
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "ffn_dim")
    }
    config = transformers.PegasusXConfig(
        vocab_size=64, d_model=32, block_size=4, num_global_tokens=2, init_std=0.3, **sizes
    )
    model = built(transformers.AutoModelForSeq2SeqLM, config)
    lm.assert_matches_eager(model, lm.training_step, served)


def test_a_layer_that_has_no_eager_attention_warns_when_asked_for_weights(registry):
    q = torch.randn(1, 2, 3, 8)
    with pytest.warns(UserWarning, match="output_attentions"):
        assert attention(torch.nn.Identity(), q, q, q, None, output_attentions=True)[1] is None


@pytest.mark.parametrize("name", ["sinks", "block_indices"])
def test_an_option_that_cannot_be_honoured_raises(name):
    q = torch.randn(1, 2, 3, 8)
    with pytest.raises(ValueError, match=f"passes {name}"):
        attention(torch.nn.Identity(), q, q, q, None, **{name: q})


def test_queries_that_a_batch_shares():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(4, 2, 5, 8)
    got, _ = attention(torch.nn.Identity(), q, k, k, None, is_causal=False)
    assert_near(got.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, k))
