"""A model that does not get our attention stays right, and its user is told once."""

import pickle

import pytest
import torch

transformers = pytest.importorskip("transformers")

from kernel_loader.integrations.transformers import patch, register, unpatch  # noqa: E402
from tests.support import architectures  # noqa: E402
from tests.support import language_models as lm  # noqa: E402
from tests.support.dropins import OURS, assert_near  # noqa: E402
from tests.support.new_transformers import told  # noqa: E402

pytestmark = pytest.mark.usefixtures("registry")
SPARSE = dict(layer_types=["indexed_attention"] * 2, index_block_size=2, index_topk_blocks=2)


@pytest.mark.parametrize("by_patch", [False, True])
@pytest.mark.parametrize(
    ("model_type", "changes", "phrase"),
    [
        ("deberta-v2", {}, "DebertaV2Config compute attention themselves"),
        ("bloom", {}, "BloomConfig compute attention themselves"),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}, "compute attention"),
        ("groupvit", {}, "GroupViTConfig compute attention themselves"),
        ("mamba", {}, "have no attention layers"),
        ("minimax_m3_vl_text", SPARSE, "drop their mask"),
    ],
)
def test_an_unserved_model_says_so_once(served, by_patch, model_type, changes, phrase):
    register()
    want = architectures.padded(architectures.tiny(model_type, **changes))
    with told(phrase):
        for _ in range(2):
            model = architectures.tiny(
                model_type, "eager" if by_patch else "kernel_loader", **changes
            )
            got = architectures.padded(patch(model) if by_patch else model)
    assert_near(got, want, 1e-4)
    assert OURS not in served.names


@pytest.mark.slow
def test_a_compiled_model_says_so_too():
    register()
    model = architectures.tiny("mpt", "kernel_loader")
    with told("MptConfig compute attention themselves"):
        torch.compile(model, backend="eager")(**lm.batch())


def test_the_part_that_is_not_served_is_named(served):
    with told("the layers of GotOcr2VisionEncoder compute attention themselves"):
        architectures.forward(patch(architectures.tiny("got_ocr2")))
    assert OURS in served.names


def test_attention_outside_a_model_is_named():
    with told("the layers of LlamaDecoderLayer cannot be switched"):
        patch(torch.nn.Linear(2, 2))
        patch(lm.tiny("llama").model.layers[0])


@pytest.mark.parametrize("model_type", ["llama", "dpr"])
def test_a_served_model_is_silent_and_keeps_no_hook(served, model_type):
    register()
    with told():
        model = pickle.loads(pickle.dumps(architectures.tiny(model_type, "kernel_loader")))
        architectures.padded(model)
    assert served.names == {OURS}
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("switch", [patch, lambda m: m.set_attn_implementation("kernel_loader")])
def test_a_model_that_wants_its_weights_keeps_them_and_saves(switch, tmp_path):
    model = lm.tiny("llama")
    model.config.output_attentions = True
    want = model(**lm.batch()).attentions
    with told("output_attentions=True"):
        switch(model)
        got = model(**lm.batch()).attentions
    assert_near(torch.stack(got), torch.stack(want), 1e-4)
    model.save_pretrained(tmp_path)
    assert unpatch(model).config._attn_implementation == "eager"
