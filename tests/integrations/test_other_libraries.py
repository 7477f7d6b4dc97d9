"""timm and sentence-transformers, which need only the general rules."""

import copy
import re

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import describe, patch
from tests.support.libraries import import_timm
from tests.support.plain_models import counted, ours_first  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ours_first")]
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
VIT = dict(img_size=32, embed_dim=64, depth=2, num_heads=2)
SWIN = dict(img_size=32, embed_dim=32, depths=(2,), num_heads=(2,), window_size=4)


@pytest.mark.parametrize(
    ("name", "sizes", "expected"),
    [
        ("vit_small_patch16_224", VIT, dict(linear=9, flash_attention=2, layer_norm=1)),
        ("vit_small_patch14_dinov2", VIT, None),
        ("vit_base_patch16_siglip_224", VIT, None),
        ("eva02_tiny_patch14_224", VIT, None),
        ("swin_tiny_patch4_window7_224", SWIN, None),
        ("convnext_atto", dict(depths=(1, 1, 1, 1)), None),
    ],
)
def test_timm(name, sizes, expected):
    torch.manual_seed(0)
    stock = import_timm().create_model(name, num_classes=32, **sizes).eval()
    for parameter in stock.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    ours = patch(copy.deepcopy(stock))
    with torch.no_grad(), counted() as calls:
        assert_close(ours(IMAGES), stock(IMAGES), atol=1e-4, rtol=1e-4)
    assert calls == expected if expected else calls["linear"]
    found = [torch.autograd.grad(m(IMAGES).sin().sum(), [*m.parameters()]) for m in (ours, stock)]
    assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_patched_sentence_transformer_saves_as_a_stock_one(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense

    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.append(Dense(384, 32, activation_function=torch.nn.GELU()))
    sentences = ["A short one.", "And a sentence that has a few more words in it."]
    want = model.encode(sentences, convert_to_tensor=True)
    with counted() as calls:
        assert_close(patch(model).encode(sentences, convert_to_tensor=True), want)
    assert (calls["flash_attention"], calls["linear"]) == (6, 6 * 4 + 2)
    assert re.search("Pooling +1 +left alone", describe(model))
    model.save(str(tmp_path))
    assert not any("kernel_loader" in file.read_text() for file in tmp_path.rglob("*.json"))
    loaded = library.SentenceTransformer(str(tmp_path), device="cpu")
    assert_close(loaded.encode(sentences, convert_to_tensor=True), want)
