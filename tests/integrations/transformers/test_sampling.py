"""`generate` on the op `sample`. Only the choice of tokens is switched, so logits are the same."""

import copy
import inspect
import math
import pickle
import re

import pytest
import torch

from kernel_loader import describe, patch, record_calls, unpatch
from kernel_loader.extensions.ops.sampling.samples import textbook

transformers = pytest.importorskip("transformers")

from kernel_loader.integrations.transformers.generate import switch  # noqa: E402
from kernel_loader.integrations.transformers.generate.processors import settings_of  # noqa: E402
from kernel_loader.integrations.transformers.generate.scores import Pending  # noqa: E402
from tests.support.language_models import LENGTH, batch, tiny  # noqa: E402
from tests.support.new_transformers import told, without  # noqa: E402

STEPS = 8
SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
BANS = {"suppress_tokens": [*range(20, 40), 999], "begin_suppress_tokens": [*range(40, 60)]}


def with_twin(stock):
    ours = copy.deepcopy(stock)
    switch.switch_sampling(ours)
    return stock, ours


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    return with_twin(tiny("llama", num_hidden_layers=1, initializer_range=0.2))


def generate(model, inputs=None, **options):
    """The result, and how many steps the op served."""
    torch.manual_seed(7)
    options = {"max_new_tokens": STEPS, "eos_token_id": None, "pad_token_id": 0} | options
    with record_calls() as calls:
        result = model.generate(**(inputs or batch("left")), **options)
    return result, calls.counts.get("sample_cpu", 0)


def assert_same(models, served, inputs=None, **options):
    (want, none), (got, steps) = (generate(model, inputs, **options) for model in models)
    assert (none, steps) == (0, served)
    assert type(got) is torch.Tensor
    assert torch.equal(got, want)


def test_describe_says_who_chooses_the_tokens(models):
    stock, ours = models[0], copy.deepcopy(models[1])
    assert "choice of tokens" not in describe(stock)
    assert re.search("choice of tokens +1 +sample", describe(ours))
    ours.generation_config.num_beams = 2
    assert re.search("choice of tokens +1 +left alone: .* beams", describe(ours))
    assert generate(ours)[1] == 0


def own(*processors):
    return {"logits_processor": transformers.LogitsProcessorList(processors)}


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({}, STEPS),
        ({"repetition_penalty": 1.8, **BANS}, STEPS),
        ({"eos_token_id": [*range(1, 64)], "min_new_tokens": 3}, 4),
        ({"eos_token_id": [*range(8, 64)], "min_length": LENGTH + STEPS}, STEPS),
        ({"forced_eos_token_id": 5}, STEPS - 1),
        ({"do_sample": True, "top_k": 1, "repetition_penalty": 0.5}, STEPS),
        (own(transformers.RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=12)), STEPS),
    ],
)
def test_the_tokens_are_the_stock_ones(models, options, served):
    assert_same(models, served, **options)


def test_padding_is_not_penalized(models):
    inputs = batch("left")
    first = generate(models[0], inputs, repetition_penalty=9.0)[0][1, LENGTH]
    inputs["input_ids"][1, :4] = first
    assert generate(models[1], inputs, repetition_penalty=9.0)[0][1, LENGTH] == first


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.4, **BANS},
        {"temperature": 3.0, "min_p": 0.6, "num_return_sequences": 3},
        {"top_k": 0, **own(transformers.TopPLogitsWarper(0.01, min_tokens_to_keep=5))},
    ],
)
def test_each_token_is_drawn_from_the_stock_scores_by_the_seed(models, options):
    out, steps = generate(models[1], do_sample=True, **options, **SCORES)
    assert steps == STEPS
    assert {*map(type, out.scores + out.logits)} == {torch.Tensor}
    torch.manual_seed(7)
    for scores, tokens in zip(out.scores, out.sequences[:, LENGTH:].t(), strict=True):
        assert torch.equal(tokens, textbook(scores, torch.rand(len(scores), dtype=torch.float64)))
    assert torch.equal(generate(models[1], do_sample=True, **options)[0], out.sequences)


def test_scores_and_logits_are_the_stock_ones(models):
    want, got = (generate(m, repetition_penalty=1.5, **BANS, **SCORES)[0] for m in models)
    for name in ("scores", "logits"):
        assert torch.equal(torch.stack(got[name]), torch.stack(want[name]))


class Reversed(transformers.TemperatureLogitsWarper):
    def __call__(self, input_ids, scores):
        return -scores


def with_one_more_attribute():
    processor = transformers.TemperatureLogitsWarper(0.5)
    processor.schedule = None
    return processor


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 2},
        {"typical_p": 0.5},
        {"num_beams": 2},
        own(Reversed(1.0)),
        own(with_one_more_attribute()),
        own(transformers.TopPLogitsWarper(0.5)),  # before the usual top-k
        own(transformers.TopKLogitsWarper(3, filter_value=-1.0)),
        own(transformers.TopKLogitsWarper(3), transformers.SuppressTokensLogitsProcessor([3]))
        | {"top_k": 0},
        own(transformers.TopKLogitsWarper(3, min_tokens_to_keep=2)) | {"top_k": 0, "top_p": 0.1},
    ],
)
def test_other_processors_run_the_stock_code(models, options):
    assert_same(models, 0, do_sample=True, **options)


def test_a_filter_before_the_greedy_choice_runs_the_stock_code(models):
    assert_same(models, 0, **own(transformers.TopPLogitsWarper(0.1)))


def test_a_setting_that_only_stock_accepts(models):
    out, steps = generate(models[1], do_sample=True, temperature=math.inf)
    assert (out.shape[1], steps) == (LENGTH + STEPS, 0)


def test_nothing_to_draw_raises_as_it_does_in_stock(models):
    for model in models:
        with pytest.raises(RuntimeError, match="probability tensor"):
            generate(model, do_sample=True, suppress_tokens=[*range(64)])


def test_streamers_and_criteria_see_plain_tensors_and_may_change_a_processor(models):
    def run(model):
        seen, penalty = [], transformers.RepetitionPenaltyLogitsProcessor(5.0)

        class Watcher(transformers.StoppingCriteria):
            def __call__(self, input_ids, scores):
                penalty.penalty = 1 / penalty.penalty
                self.put(scores[-1])
                return torch.tensor([len(scores) > 2, len(scores) > 4])

            def put(self, tensor):
                seen.append((type(tensor), tensor.tolist()))

            def end(self):
                seen.append("end")

        options = {"streamer": Watcher(), "stopping_criteria": [Watcher()], **own(penalty)}
        out, steps = generate(model, **options, **SCORES)
        return steps, (seen, out.sequences.tolist())

    (_, want), (steps, got) = map(run, models)
    assert (steps, got) == (5, want)


def test_each_sequence_ends_at_its_own_token(models):
    free = generate(models[0])[0][:, LENGTH:]
    ends = [int(free[0, 1]), int(free[1, 5])]
    want, got = (generate(model, eos_token_id=ends)[0] for model in models)
    assert want.shape[1] < LENGTH + STEPS
    assert torch.equal(got, want)


def test_any_other_use_of_pending_scores_gets_the_stock_values():
    logits, ids = torch.tensor([[3.0, 2.0, 1.0]]), torch.tensor([[0]])
    ban = transformers.SuppressTokensLogitsProcessor([0])
    scores = Pending.of(logits, settings_of([ban], ids), lambda: ban(ids, logits))
    softmax = torch.nn.functional.softmax(scores, dim=-1)
    assert torch.equal(softmax * 1, ban(ids, logits).softmax(-1))
    assert torch.argmax(scores, dim=-1) == 1
    scores[:, 2] = 9
    assert torch.argmax(scores, dim=-1) == 2
    assert torch.cat([scores]).tolist() == [[-math.inf, 2, 9]]


def test_t5():
    sizes = dict(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    torch.manual_seed(0)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    models = with_twin(transformers.T5ForConditionalGeneration(config).eval())
    assert_same(models, STEPS - 1, repetition_penalty=2.0, forced_bos_token_id=9)


def test_whisper():
    sizes = dict(vocab_size=64, d_model=16, num_mel_bins=8, max_source_positions=10, init_std=0.3)
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
    ids = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**sizes, **ids)
    models = with_twin(transformers.WhisperForConditionalGeneration(config).eval())
    inputs = {"input_features": torch.randn(2, 8, 20)}
    assert_same(models, STEPS, inputs, eos_token_id=2, min_new_tokens=STEPS, **BANS)


def test_patch_turns_it_on_and_unpatch_off(models, monkeypatch):
    model = patch(copy.deepcopy(models[0]))
    assert generate(model)[1] == STEPS
    saved, mixin = pickle.dumps(model), transformers.GenerationMixin
    assert generate(unpatch(model))[1] == 0
    monkeypatch.setattr(mixin, "_sample", mixin._sample.__wrapped__)  # as in a new process
    assert generate(pickle.loads(saved))[1] == STEPS


@pytest.mark.usefixtures("models")
def test_the_loop_is_wrapped_once_and_keeps_its_signature():
    wrapped = transformers.GenerationMixin._sample
    switch.install_sampling()
    assert transformers.GenerationMixin._sample is wrapped
    assert "streamer" in inspect.signature(wrapped).parameters


@pytest.mark.usefixtures("registry")
def test_it_steps_aside_for_a_transformers_that_lacks_a_processor(models):
    ours = [f"{switch.__package__}.{name}" for name in ("processors", "sampling")]
    gone = "transformers.generation.logits_process:MinPLogitsWarper"
    with without(gone, ours), told("generate chooses its tokens"):
        switch.switch_sampling(copy.deepcopy(models[0]))
