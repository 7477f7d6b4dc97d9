"""`generate` on the growing cache: the stock model's values, and the bits of `replay=False`."""

import copy
import pickle
import sys

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import describe, patch, quantize
from tests.support.replaying import counting_replays, twins

transformers = pytest.importorskip("transformers")

from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer  # noqa: E402

from kernel_loader.integrations.transformers.generate import cache as growing  # noqa: E402

EXACT, CLOSE = {"rtol": 0, "atol": 0}, {"rtol": 1e-4, "atol": 1e-4}
TOKENS = dict(vocab_size=64, pad_token_id=0, bos_token_id=1, eos_token_id=2)
LLAMA = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4)
LLAMA |= dict(num_key_value_heads=2, head_dim=8, initializer_range=0.2)
BART = dict(d_model=32, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=32, decoder_ffn_dim=32)
BART |= dict(encoder_attention_heads=2, decoder_attention_heads=2, decoder_start_token_id=1)
AUDIO = dict(num_mel_bins=4, max_source_positions=10, begin_suppress_tokens=None)
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA | dict(sliding_window=5),
    "gemma2": LLAMA | dict(sliding_window=5),
    "gpt2": dict(n_embd=32, n_layer=2, n_head=2),
    "t5": dict(d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0),
    "bart": BART,
    "whisper": BART | AUDIO,
}
IDS = torch.tensor([[0, 0, 9, 4, 9, 4], [7, 5, 3, 7, 5, 3]])


@pytest.fixture(autouse=True)
def _small_rooms(monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 16)


def tiny(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TOKENS, **FAMILIES[family] | settings)
    kind = "SpeechSeq2Seq" if family == "whisper" else "Seq2SeqLM"
    auto = f"AutoModelFor{kind if config.is_encoder_decoder else 'CausalLM'}"
    return getattr(transformers, auto).from_config(config).eval()


def generated(model, ids, steps=24, **settings):
    if model.config.model_type == "whisper":
        ids, settings["attention_mask"] = ids.repeat(1, 20)[:, :80].view(-1, 4, 20).cos(), None
    lengths = dict(max_new_tokens=steps, min_new_tokens=steps)
    generate = transformers.GenerationMixin.generate
    return generate(
        model, ids, **lengths, **settings, return_dict_in_generate=True, output_logits=True
    )


def assert_same_run(stock, models, ids, **settings):
    """Returns the programs that ran."""
    with counting_replays() as ran:
        ours, plain, want = (generated(m, ids, **settings) for m in (*models, stock))
    assert_close((ours.sequences, ours.logits), (plain.sequences, plain.logits), **EXACT)
    assert_close((ours.sequences, ours.logits), (want.sequences, want.logits), **CLOSE)
    return ran


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_replay_with_padding_and_beams_as_the_cache_grows(family):
    stock = tiny(family)
    models = twins(stock)
    for settings in (
        {},
        {"attention_mask": IDS != 0},
        {"attention_mask": IDS != 0, "num_beams": 2},
    ):
        ran = assert_same_run(stock, models, IDS.clamp(min=not settings), **settings)
        assert len(ran) >= 16, describe(models[0])


@pytest.mark.parametrize(
    ("family", "settings", "replays"),
    [
        ("qwen2_moe", dict(num_experts=4, shared_expert_intermediate_size=32), True),
        ("llama4_text", dict(attention_chunk_size=4, intermediate_size_mlp=32), False),
    ],
)
def test_a_mask_of_another_kind_matters_only_if_a_layer_uses_it(
    family, settings, replays, monkeypatch
):
    monkeypatch.setitem(FAMILIES, family, LLAMA | settings | {"moe_intermediate_size": 32})
    stock = tiny(family)
    assert bool(assert_same_run(stock, twins(stock), IDS[1:], steps=8)) == replays


@pytest.mark.parametrize("family", ["llama", "mistral", "t5"])
def test_another_length_needs_no_new_recording(family, monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 64)
    stock = tiny(family)
    models = twins(stock)
    (program,) = {*assert_same_run(stock, models, IDS[1:], steps=8)}
    for length in (1, 4, 33):
        ran = assert_same_run(stock, models, torch.arange(3, 3 + length)[None], steps=8)
        assert ran.count(program) >= 7


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("way", ["lookup", "assistant"])
def test_steps_of_several_tokens_replay(family, way, monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 256)
    stock, helper = tiny(family), patch(tiny(family, num_hidden_layers=1))
    helper.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0)
    settings = {"assistant_model": helper}
    ids = IDS[1:]
    if way == "lookup":
        settings, ids = {"prompt_lookup_num_tokens": 2}, torch.arange(3, 64).repeat(2)[None]
    ours, plain = twins(stock)
    shapes = []
    ours.register_forward_pre_hook(
        lambda _, a, k: shapes.append(k["input_ids"].shape[1]), with_kwargs=True
    )
    with counting_replays() as ran:
        found = generated(ours, ids, 40, **settings)
    want = generated(stock, ids, 40)
    assert_close(found.logits, generated(plain, ids, 40, **settings).logits, **EXACT)
    assert torch.equal(found.sequences, want.sequences)
    own = vars(ours)["_kernel_loader_replay"].programs(ours)
    assert shapes.count(3) > 10 and sum(program in own for program in ran) > shapes.count(3) - 5


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "kept", [lambda cache: cache, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_returned_cache_serves_the_next_turn(family, kept):
    def two_turns(model):
        with torch.inference_mode():
            first = generated(model, IDS[1:], 8)
        ids = torch.cat([first.sequences, IDS[1:, :3]], 1)
        return generated(model, ids, 5, cache=kept(first.cache)).logits

    stock = tiny(family)
    assert_close(two_turns(patch(copy.deepcopy(stock))), two_turns(stock), **CLOSE)


def test_a_cache_of_the_callers_own_is_left_as_it_is():
    model = patch(tiny("llama"))
    cache = transformers.DynamicCache(config=model.config)
    with counting_replays() as ran:
        generated(model, IDS[1:], 8, cache=cache)
    assert not ran and type(cache.layers[0]) is DynamicLayer
    assert "the caller's own" in describe(model)


@pytest.mark.parametrize("prepare", [patch, quantize])
def test_a_step_takes_few_python_calls(prepare, monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 64)
    model, calls = prepare(tiny("llama", num_hidden_layers=8, tie_word_embeddings=True)), []
    out = generated(model, IDS[1:], 8)
    given = dict(input_ids=IDS[1:, :1], cache=out.cache, position_ids=IDS[1:, :1] + 6)
    with torch.no_grad(), counting_replays() as ran:
        for _ in range(6):
            calls.clear()
            sys.setprofile(lambda _, event, __: calls.append(event))
            model(**given, use_cache=True, return_dict=True, logits_to_keep=1)
            sys.setprofile(None)
    assert len(ran) == 3 and ran[0].torch_calls == 2  # the cosines and sines
    assert calls.count("call") < 120


def test_rotary_frequencies_that_follow_the_length_are_followed():
    rope = dict(rope_type="dynamic", factor=2.0, rope_theta=100.0)
    stock = tiny("llama", max_position_embeddings=14, rope_parameters=rope)
    models = twins(stock)
    for _ in range(2):
        assert assert_same_run(stock, models, IDS[1:, :2], steps=13 + 3)


def test_hidden_states_come_out_and_their_idle_hooks_are_no_obstacle():
    ours, plain = twins(tiny("llama"))
    with counting_replays() as ran:
        got, want = (generated(m, IDS[1:], 9, output_hidden_states=True) for m in (ours, plain))
    assert ran
    assert_close(got.hidden_states, want.hidden_states, **EXACT)
    assert assert_same_run(tiny("llama"), (ours, plain), IDS[1:], steps=9)


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("seed", range(8))
def test_a_layer_does_what_the_stock_one_does_in_any_order(seed, window):
    generator = torch.Generator().manual_seed(seed)
    stock = DynamicSlidingWindowLayer(window) if window else DynamicLayer()
    if window and seed % 2:
        stock.activate_past_recording()
    kind = growing.GrowingWindowLayer if window else growing.GrowingLayer
    layers, batch, seen = [kind.replacing(vars(stock)), stock], 3, []

    def drawn(most):
        return int(torch.randint(most, (), generator=generator))

    for step in range(60):
        choice = drawn(14) if step else 0
        order = torch.randint(batch, (batch,), generator=generator)
        if choice < 7:
            k, v = torch.randn(2, batch, 2, 1 + drawn(5), 4, generator=generator)
            with torch.set_grad_enabled(choice == 6):
                pair = [layer.update(k, v[..., :3]) for layer in layers]
            assert_close(*pair, **EXACT)
            seen += [pair] * (choice == 5)
        elif choice < 9 and (not window or seed % 2) and stock.keys.shape[2] > (window or 0) + 1:
            [layer.crop(-2) for layer in layers]
        elif choice == 9:
            [layer.reorder_cache(order) for layer in layers]
        elif choice == 10:
            batch = 1 + drawn(3)
            [layer.batch_select_indices(order.repeat(3)[:batch]) for layer in layers]
        elif choice == 11:
            for layer in layers:
                layer.keys = layer.keys * 2
        elif choice == 12:
            layers[0] = (copy.copy, copy.deepcopy)[drawn(2)](layers[0])
        else:
            seen.append([(layer.keys, layer.values) for layer in layers])
        assert len({(layer.get_seq_length(), layer.get_mask_sizes(2)) for layer in layers}) == 1
    for ours, theirs in [*seen, [(layer.keys, layer.values) for layer in layers]]:
        assert_close(ours, theirs, **EXACT)  # what was shown earlier has not changed
