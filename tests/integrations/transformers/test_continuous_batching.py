"""`generate_batch` on our attention gives the tokens of eager `generate`."""

import copy
import types

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.27")

from transformers.generation.continuous_batching import continuous_api, model_runner  # noqa: E402

from kernel_loader import record_calls  # noqa: E402
from kernel_loader.integrations.transformers import patch, register, unpatch  # noqa: E402
from tests.support import architectures  # noqa: E402
from tests.support.accelerator import Graph, as_accelerator  # noqa: E402
from tests.support.language_models import tiny  # noqa: E402

NEW_TOKENS = 6
PACKED, IN_PLACE = {"flash_attention_cpu"}, {"paged_attention_cpu", "kv_cache_write_cpu"}
_GENERATOR = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(3, 64, (n,), generator=_GENERATOR).tolist() for n in (3, 13, 1, 22)]


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """transformers collects garbage at each stop, which takes longer than the tests."""
    monkeypatch.setattr(continuous_api, "gc", types.SimpleNamespace(collect=lambda: 0))


def settings(**changes):
    """Small pages and batches, so that prompts are split and share a batch with decoding."""
    sizes = {"page_size": 4, "num_blocks": 128, "max_batch_tokens": 16, **changes}
    generation = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": -1}
    return {
        "generation_config": transformers.GenerationConfig(**generation),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**sizes),
    }


def batched(model, persistent=False, **changes):
    """The tokens, and the attention kernels that ran."""
    with record_calls() as calls:
        results = model.generate_batch(
            PROMPTS, **settings(**changes), progress_bar=False, persistent_manager=persistent
        )
    assert [result.error for result in results.values()] == [None] * len(PROMPTS)
    names = {name for name in calls.counts if "attention" in name or "cache" in name}
    return [result.generated_tokens for result in results.values()], names


def one_by_one(model, prompts=PROMPTS):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": -1}
    rows = [torch.tensor([prompt]) for prompt in prompts]
    whole = [model.generate(ids, attention_mask=torch.ones_like(ids), **options) for ids in rows]
    return [ids[0, -NEW_TOKENS:].tolist() for ids in whole]


@pytest.mark.parametrize(
    "family, changes, kernels",
    [
        ("llama", {}, PACKED | IN_PLACE),
        ("mistral", {}, PACKED),
        ("gemma2", {}, PACKED),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, PACKED | IN_PLACE),
        ("gpt_oss", {}, PACKED),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, PACKED | IN_PLACE),
    ],
)
def test_windows_soft_caps_sinks_and_grouped_heads(family, changes, kernels):
    model = tiny(family, **changes)
    want = one_by_one(model)
    assert batched(patch(model)) == (want, kernels)
    assert model.config._attn_implementation == "kernel_loader"
    assert one_by_one(model) == want


@pytest.mark.parametrize("family", ["diffllama", "deepseek_v3"])
def test_keys_that_change_after_the_cache_are_not_read_in_place(family):
    model = architectures.tiny(family)
    want = one_by_one(model)
    assert batched(patch(model)) == (want, PACKED)


@pytest.mark.parametrize("blocks, kernels", [(0, PACKED), (7, PACKED | IN_PLACE)])
def test_the_length_of_block_tables_can_be_set(blocks, kernels):
    model = tiny("llama")
    want = one_by_one(model)
    assert batched(patch(model), max_blocks_per_request=blocks) == (want, kernels)


def test_a_model_loaded_by_name_shares_prefixes_and_builds_no_mask(tmp_path):
    stock = tiny("llama")
    stock.save_pretrained(tmp_path)
    register()
    model = type(stock).from_pretrained(tmp_path, attn_implementation="kernel_loader")
    prompts, got, widths = [PROMPTS[3], [*PROMPTS[3][:20], 5, 6]], [], []
    with model.continuous_batching_context_manager(**settings()) as manager:
        model.model.embed_tokens.register_forward_hook(lambda _, x, y: widths.append(y.shape[1]))
        for prompt in prompts:
            widths.clear()
            manager.add_request(prompt)
            got.append(manager.get_result(timeout=60).generated_tokens)
        assert manager.batch_processor.inputs_and_outputs.attention_mask is None
    assert got == one_by_one(stock, prompts)
    assert widths[0] == 2


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_padded_batches(family, monkeypatch):
    """Asking to compile pads the tokens and the requests."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model = tiny(family)
    want = one_by_one(model)
    padding = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32}
    assert batched(patch(model), default_compile_level=1, **padding)[0] == want


@pytest.mark.parametrize("family, kernels", [("llama", PACKED | IN_PLACE), ("gemma2", PACKED)])
def test_graphs_replay_for_later_batches(family, kernels, monkeypatch):
    """They are kept under transformers' own keys, and none of them waits for the device."""
    graphs, keys = {}, []
    run = model_runner.ModelRunner._forward_process_and_sample

    def replayed(runner, *args):
        keys.append(runner.inputs_and_outputs._get_graph_key())
        if keys[-1] in graphs:
            graphs[keys[-1]].replay()
        else:
            graphs[keys[-1]] = Graph(lambda: run(runner, *args))

    monkeypatch.setattr(model_runner.ModelRunner, "_forward_process_and_sample", replayed)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # it still pads
    model = tiny(family)
    want = one_by_one(model)
    padding = {"q_padding_interval_size": 16, "kv_padding_interval_size": 64}
    with as_accelerator():
        got, names = batched(patch(model), default_compile_level=1, **padding)
    assert (got, names) == (want, kernels)
    assert len(graphs) < len(keys)


@pytest.mark.slow
def test_a_compiled_batch(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend="eager"))
    model = tiny("llama", num_hidden_layers=1)
    want = one_by_one(model)
    assert batched(patch(model), default_compile_level=1) == (want, PACKED | IN_PLACE)


def test_other_models_do_not_change():
    model = tiny("llama")
    other = copy.deepcopy(model)
    assert batched(other) == (batched(patch(model))[0], set())
    assert other.config._attn_implementation == "eager"


def test_a_kept_manager_follows_patch_and_unpatch():
    model = tiny("llama")
    want = one_by_one(model)
    for _ in range(2):
        assert batched(patch(model), persistent=True) == (want, PACKED | IN_PLACE)
    assert batched(unpatch(model), persistent=True) == (want, set())
    assert batched(patch(model), persistent=True)[0] == want
    model.destroy_cached_continuous_batching_manager()


def test_layers_that_need_a_mask_run_on_the_stock_attention():
    class Masked(transformers.models.llama.modeling_llama.LlamaAttention):
        def forward(self, hidden_states, attention_mask=None, **keywords):
            if attention_mask is None:
                length = hidden_states.shape[1]
                attention_mask = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
            return super().forward(hidden_states, attention_mask=attention_mask, **keywords)

    class OwnMasks(transformers.LlamaForCausalLM):
        _can_set_attn_implementation_cached_value = True

    model = tiny("llama")
    want = one_by_one(model)
    model.__class__, model.model.layers[1].self_attn.__class__ = OwnMasks, Masked
    with pytest.warns(UserWarning, match="OwnMasks runs on transformers' attention"):
        assert batched(patch(model))[0] == want
    assert model.config._attn_implementation == "kernel_loader"
