"""ColossalAI's attention interfaces, against attention in float64."""

import warnings

import pytest
import torch

from kernel_loader import _Extension
from kernel_loader.compat import colossalai
from kernel_loader.compat.colossalai import AttnMaskType, ColoAttention, get_pad_info, invert_mask
from tests.support.dropins import OURS, assert_near, assert_same_gradients, exact_attention

LOADERS = [getattr(colossalai, name) for name in colossalai.__all__ if "FlashAttention" in name]
REAL = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0]])


def inputs(queries=7, keys=7, dtype=torch.float32):
    return [torch.randn(2, 3, n, 8, dtype=dtype, requires_grad=True) for n in (queries, keys, keys)]


def exact(q, k, v, visible):
    """`visible` broadcasts to `(B, Sq, Sk)`."""
    bias = torch.where(visible.expand(2, q.shape[2], k.shape[2]), 0.0, -1e30)
    rows = zip(*(x.transpose(1, 2) for x in (q, k, v)), bias, strict=True)
    return torch.stack([exact_attention(*row[:3], bias=row[3])[0] for row in rows]).transpose(1, 2)


def prepared(queries=7, keys=7, dtype=torch.float32, **options):
    return ColoAttention.prepare_attn_kwargs((2, 1, queries, keys), dtype, "cpu", **options)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2**-6), (torch.float16, 2**-9)]
)
@pytest.mark.parametrize(
    ("kind", "real", "causal"),
    [
        (None, None, False),
        (AttnMaskType.CAUSAL, None, True),
        (AttnMaskType.CAUSAL, torch.ones_like(REAL), True),
        (AttnMaskType.PADDED, REAL, False),
        (AttnMaskType.PADDED_CAUSAL, REAL, True),
    ],
)
def test_prepared_masks(served, dtype, tolerance, kind, real, causal):
    qkv = inputs(dtype=dtype)
    keywords = prepared(dtype=dtype, q_padding_mask=real, is_causal=causal)
    assert keywords.get("attention_mask_type") is kind
    real = torch.ones(2, 7, dtype=torch.bool) if real is None else real.bool()
    visible = real[:, None, :] & torch.ones(7, 7, dtype=torch.bool).tril(0 if causal else 7)
    if kind is not None:
        assert torch.equal(keywords["attention_mask"], invert_mask(visible.to(dtype))[:, None])

    got, want = ColoAttention.attention(*qkv, **keywords), exact(*qkv, visible)
    want = want * real[:, None, :, None]
    assert served.names == {OURS} and "attn_mask" not in served[0].options
    assert_near(got, want, tolerance)
    assert_same_gradients(got, want, qkv, tolerance)


@pytest.mark.parametrize("loader", LOADERS)
def test_each_loader_and_each_adapter_in_its_registry(served, loader):
    qkv, visible = inputs(5, 7), torch.rand(2, 5, 7) < torch.linspace(1, 0.3, 7)
    mask = invert_mask(visible.float())[:, None]
    adapters = [adapter() for adapter in loader.REGISTRY]
    assert adapters and all(a.is_available() and not a.assert_compatible() for a in adapters)
    for attend in (loader().load(), *(adapter.load() for adapter in adapters)):
        assert_near(attend(*qkv, attention_mask=mask), exact(*qkv, visible))
    assert served.names == {OURS}


@pytest.mark.parametrize(
    "load",
    [
        lambda loader: loader().load("flash_attention_sdpa_cuda"),
        lambda loader: loader().load("flash_attention_sdpa"),
        lambda loader: loader(disable="*_cpu").load(),
    ],
)
def test_a_chosen_backend_keeps_the_layout(served, load):
    qkv = inputs()
    got = load(colossalai.FlashAttentionLoader)(*qkv, is_causal=True)
    assert served.names == {"flash_attention_sdpa"}
    assert_near(got, exact(*qkv, torch.ones(7, 7, dtype=torch.bool).tril()))


@pytest.mark.parametrize(("queries", "keys"), [(1, 7), (3, 7), (7, 3)])
def test_on_a_rectangle_the_mask_decides_the_alignment(registry, queries, keys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qkv, keywords = inputs(queries, keys), prepared(queries, keys, is_causal=True)
    assert ["top-left" in str(warning.message) for warning in caught] == [True] * (queries == 3)
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys if queries == 1 else 0)
    assert_near(ColoAttention.attention(*qkv, **keywords), exact(*qkv, visible))


@pytest.mark.filterwarnings("error:.*top-left")
@pytest.mark.parametrize("real", [REAL, torch.ones_like(REAL), REAL.roll(2, 1)])
@pytest.mark.parametrize(("queries", "described"), [(1, 1), (4, 4), (1, 7), (4, 7)])
@pytest.mark.parametrize("copied", [False, True])
def test_new_tokens_see_the_cache(served, registry, real, queries, described, copied):
    """Shardformer's GPT-2 and OPT describe the new tokens' scores, and its Llama all tokens'."""
    q, k, v = inputs()
    visible = real.bool()[:, None, :] & torch.ones(7, 7, dtype=torch.bool).tril()
    want = (exact(q, k, v, visible) * real[:, None, :, None])[:, :, -queries:]

    keywords = prepared(described, 7, q_padding_mask=real, is_causal=True)
    assert torch.equal(keywords["attention_mask"][:, 0] == 0, visible[:, -described:])
    if copied:
        keywords["attention_mask"] = keywords["attention_mask"].clone()
    got = ColoAttention.attention(q[:, :, -queries:], k, v, **keywords)
    assert served.names == {OURS} and ("attn_mask" in served[0].options) == copied
    assert_near(got, want)
    assert_same_gradients(got, want, (q, k, v))


def test_with_its_own_padding_of_the_keys_a_cache_is_aligned_by_position():
    qkv, ones = inputs(3, 7), torch.ones_like(REAL)
    keywords = prepared(3, 7, q_padding_mask=ones, kv_padding_mask=REAL.roll(2, 1), is_causal=True)
    visible = REAL.roll(2, 1).bool()[:, None] & torch.ones(3, 7, dtype=torch.bool).tril(4)
    assert_near(ColoAttention.attention(*qkv, **keywords), exact(*qkv, visible))


def test_pad_info():
    longest, totals, indices = get_pad_info(REAL)
    assert (longest, totals.tolist(), totals.dtype) == (5, [0, 5, 9], torch.int32)
    assert indices.tolist() == [2, 3, 4, 5, 6, 7, 8, 9, 10]
    longest, totals = get_pad_info(REAL, invert=True, return_indices=False)
    assert (longest, totals.tolist()) == (3, [0, 2, 5])


@pytest.mark.parametrize("q_padding_mask", [None, torch.ones(2, 4)])
def test_cross_attention(q_padding_mask):
    qkv, keywords = (
        inputs(4, 7),
        prepared(4, 7, q_padding_mask=q_padding_mask, kv_padding_mask=REAL),
    )
    assert_near(ColoAttention.attention(*qkv, **keywords), exact(*qkv, REAL.bool()[:, None]))


def test_a_prepared_mask_that_is_changed_counts():
    qkv, keywords = inputs(), prepared(is_causal=True)
    keywords["attention_mask"][0, :, 3:, 0] = -torch.inf
    visible = keywords["attention_mask"][:, 0] == 0
    assert_near(ColoAttention.attention(*qkv, **keywords), exact(*qkv, visible))


def test_a_huge_mask_is_never_made():
    keywords = prepared(10**5, 10**5, is_causal=True)
    assert keywords["attention_mask"].numel() == 0
    qkv = inputs()
    want = exact(*qkv, torch.ones(7, 7, dtype=torch.bool).tril())
    assert_near(ColoAttention.attention(*qkv, **keywords), want)


def test_a_registered_extension_serves_its_loader(monkeypatch):
    loader = colossalai.FlashAttentionForFloatAndCustomMaskLoader
    monkeypatch.setattr(loader, "REGISTRY", list(loader.REGISTRY))

    @loader.register_extension
    class Mine(_Extension):
        name = "mine"

        def load(self):
            return lambda q, k, v, **keywords: v

    qkv = inputs()
    assert ColoAttention.attention(*qkv) is qkv[2]
    assert Mine not in colossalai.FlashAttentionLoader.REGISTRY


def test_bad_arguments():
    qkv = inputs()
    with pytest.raises(ValueError, match="PADDED needs cu_seqlens_q"):
        ColoAttention.attention(*qkv, torch.zeros(7, 7), AttnMaskType.PADDED)
    with pytest.raises(TypeError, match="attention_mask has dtype"):
        ColoAttention.attention(*qkv, torch.ones(7, 7, dtype=torch.bool))
    with pytest.raises(ValueError, match="kv_padding_mask has shape"):
        prepared(7, 5, q_padding_mask=REAL)
