"""A patched model's choice of kernels is its own, and the rest of its config stays shared."""

import copy
import pickle

import pytest
import torch

transformers = pytest.importorskip("transformers")

from kernel_loader import record_calls  # noqa: E402
from kernel_loader.integrations.transformers import patch, unpatch  # noqa: E402
from tests.support import architectures  # noqa: E402
from tests.support.dropins import OURS  # noqa: E402


def ran(model):
    with record_calls() as calls:
        architectures.padded(model)
    return {OURS, "moe_combine_cpu"} & set(calls.counts)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llava", "t5"])
def test_models_on_one_config_switch_alone(model_type):
    first = architectures.tiny(model_type)
    config, second = first.config, type(first)(first.config).eval()
    want = architectures.padded(second)
    kernels = ran(patch(first))
    assert kernels == ({OURS, "moe_combine_cpu"} if "moe" in model_type else {OURS})
    assert torch.equal(architectures.padded(second), want) and not ran(second)
    third = patch(type(first)(first.config).eval())
    patch(second)
    assert not ran(unpatch(first)) and first.config is config
    assert ran(second) == ran(third) == kernels
    type(first)._from_config(config, attn_implementation="eager")  # which writes to the config
    assert ran(second) == kernels


def test_every_other_setting_is_still_shared():
    model = architectures.tiny("llava")
    config = model.config
    patch(model)
    config.text_config.use_cache, model.config.image_seq_length = False, 7
    assert model(torch.tensor([[4, 5]])).cache is None
    assert config.image_seq_length == 7 and model.config == config == model.config
    assert model.config.text_config is model.model.language_model.config
    assert model.config.to_json_string() == config.to_json_string()
    assert {type(config): "found"}[type(model.config)] == "found"
    model.config.vision_config = other = transformers.SiglipVisionConfig()
    assert config.vision_config is other is model.config.vision_config


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_the_config_stands_alone(clone):
    config = patch(architectures.tiny("llama")).config
    twin = clone(config)
    assert twin._attn_implementation == "kernel_loader"
    twin.vocab_size, twin._attn_implementation = 5, "sdpa"
    assert (config.vocab_size, config._attn_implementation) == (96, "kernel_loader")


def test_a_part_goes_back_only_with_the_whole_that_hands_it_masks():
    model = architectures.tiny("llama")
    patch(model.model)
    assert ran(model) == {OURS} and model.config._attn_implementation == "eager"
    unpatch(patch(model).model)
    assert ran(model) == {OURS}
    assert not ran(unpatch(model))


def test_a_later_choice_of_the_user_outlasts_unpatch():
    model = architectures.tiny("llama")
    config = model.config
    patch(model).set_attn_implementation("sdpa")
    assert (unpatch(model).config._attn_implementation, config._attn_implementation) == (
        "sdpa",
        "eager",
    )
