"""Quantized models of diffusers, timm and sentence-transformers save and load again."""

import copy
import functools
import pickle

import pytest
import torch

from kernel_loader import quantize
from kernel_loader._patching.quantizing.layers import formats_of
from tests.support.libraries import import_timm

pytestmark = pytest.mark.slow


def assert_near(found, exact):
    assert (found - exact).norm() < 0.03 * exact.norm()


@pytest.fixture
def dit():
    diffusers = pytest.importorskip("diffusers")
    return diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=1, sample_size=8, out_channels=4
    ).eval()


@torch.no_grad()
def denoised(model):
    x = torch.arange(256.0).cos().view(1, 4, 8, 8).to(model.dtype)
    return model(x, torch.tensor([3]), torch.tensor([1])).sample.float()


@pytest.mark.parametrize("part", ["", "transformer_blocks.0.ff"])
def test_a_diffusers_model(dit, part, tmp_path):
    exact = denoised(dit)
    quantize(dit.get_submodule(part))
    assert formats_of(dit)
    assert_near(denoised(dit), exact)
    dit.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    loaded, report = type(dit).from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not any(report.values())
    for other in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert formats_of(other) == formats_of(dit)
        assert_near(denoised(other), denoised(dit))
        torch.testing.assert_close(other.state_dict(), dit.state_dict(), rtol=0, atol=0)
    assert_near(
        denoised(type(dit).from_pretrained(tmp_path / "first", dtype=torch.bfloat16)), exact
    )

    for name, floats in (
        ("new", type(dit).from_config(loaded.config)),
        ("back", loaded.dequantize()),
    ):
        floats.save_pretrained(tmp_path / name)
        again = type(dit).from_pretrained(tmp_path / name)
        torch.testing.assert_close(again.state_dict(), floats.state_dict(), rtol=0, atol=0)


def test_a_diffusers_model_is_quantized_while_it_loads(dit, tmp_path, monkeypatch):
    dit.save_pretrained(tmp_path)
    load = functools.partial(type(dit).from_pretrained, dtype=torch.bfloat16)
    expected = quantize(load(tmp_path), "q4_k_m", skip="attn1")
    config = {"quant_method": "kernel_loader", "format": "q4_k_m", "skip": "attn1"}
    monkeypatch.setattr("kernel_loader._patching.quantizing.quantize._swap", None)
    loaded = load(tmp_path, quantization_config=config)
    loaded.save_pretrained(tmp_path / "blocks")
    for other in (loaded, load(tmp_path / "blocks")):
        assert formats_of(other) == formats_of(expected)
        assert torch.equal(denoised(other), denoised(expected))


def test_a_diffusers_pipeline(dit, tmp_path):
    import diffusers

    vae = diffusers.AutoencoderKL(block_out_channels=[32])
    pipeline = diffusers.DiTPipeline(dit, vae, diffusers.DDIMScheduler())
    assert quantize(pipeline, skip="vae.encoder") is pipeline
    assert {name.split(".")[0] for name in formats_of(vae)} == {"decoder"}
    pipeline.save_pretrained(tmp_path)
    images = [
        each([1], generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images
        for each in (pipeline, diffusers.DiffusionPipeline.from_pretrained(tmp_path))
    ]
    torch.testing.assert_close(*images, rtol=0, atol=0)


def test_a_timm_model(tmp_path):
    timm = import_timm()

    def create():
        sizes = dict(img_size=32, embed_dim=64, depth=1, num_heads=2)
        return timm.create_model("vit_tiny_patch16_224", **sizes).eval()

    model, x = create(), torch.randn(2, 3, 32, 32)
    exact = model(x)
    assert_near(quantize(model)(x), exact)
    assert len(formats_of(model)) == 5
    torch.save(model.state_dict(), tmp_path / "state.pth")
    fresh = quantize(create())
    timm.models.load_checkpoint(fresh, str(tmp_path / "state.pth"))
    for other in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(x), model(x))


def test_a_sentence_transformer(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.append(library.base.modules.Dense(384, 64))
    texts = ["A kernel is chosen for each call.", "The cat sleeps."]
    exact = model.encode(texts, convert_to_tensor=True)
    found = quantize(model).encode(texts, convert_to_tensor=True)
    assert_near(found, exact)
    model.save(str(tmp_path), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path), device="cpu")
    assert formats_of(loaded) == formats_of(model) != {}
    torch.testing.assert_close(loaded.encode(texts, convert_to_tensor=True), found)
