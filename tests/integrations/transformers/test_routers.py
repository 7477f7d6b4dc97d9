"""Routers on `moe_route`."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.27")

from kernel_loader import patch, record_calls  # noqa: E402
from kernel_loader.integrations.transformers.experts.routers import router_replacement  # noqa: E402

ROUTERS = {
    "granitemoe": ("GraniteMoeTopKRouter", {}),
    "mixtral": ("MixtralTopKRouter", {}),
    "qwen3_moe": ("Qwen3MoeTopKRouter", {}),
    "gpt_oss": ("GptOssTopKRouter", {}),
    "deepseek_v3": ("DeepseekV3TopkRouter", {"n_group": 8, "topk_group": 3}),
}


def pair(family):
    name, settings = ROUTERS[family]
    config = transformers.CONFIG_MAPPING[family](hidden_size=128, **settings)
    code = getattr(getattr(transformers.models, family), f"modeling_{family}")
    stock = getattr(code, name)(config).eval()
    for tensor in stock.state_dict().values():
        tensor.normal_(std=0.1)
    return patch(copy.deepcopy(stock)), stock


def spread(logits, weights, ids):
    return torch.zeros_like(logits, dtype=weights.dtype).scatter(1, ids, weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ROUTERS)
@torch.no_grad()
def test_the_same_experts_and_weights(family, dtype):
    router, stock = (each.to(dtype) for each in pair(family))
    x = torch.randn(30, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    for changes in ({}, {"top_k": 3, "norm_topk_prob": True}):
        vars(router).update(changes), vars(stock).update(changes)
        with record_calls() as calls:
            got, want = router(x), stock(x)
        assert calls.counts["moe_route_cpu"] == 1
        assert [(t.dtype, t.shape) for t in got] == [(t.dtype, t.shape) for t in want]
        torch.testing.assert_close(got[0], want[0])
        if dtype is torch.float32:
            torch.testing.assert_close(spread(*got), spread(*want))
        else:  # in which experts tie
            found = (each[1].bfloat16().sort().values for each in (got, want))
            torch.testing.assert_close(*found)


def test_training_and_odd_settings_run_the_routers_own_code():
    (router, stock), x = pair("mixtral"), torch.randn(3, 128)
    with record_calls() as calls:
        assert router(x)[1].requires_grad
        with torch.no_grad():
            torch.testing.assert_close(router.train()(x), stock(x), rtol=0, atol=0)
            router.eval().top_k = 0
            assert router(x)[2].shape == (3, 0)
    assert "moe_route_cpu" not in calls.counts


def test_another_formula_in_the_same_words_is_left_alone():
    class Router(torch.nn.Module):
        def forward(self, x):
            logits = torch.nn.functional.linear(x, self.weight)
            weights, ids = (2 * logits).softmax(-1).topk(self.top_k)
            return logits, weights, ids

    Router.forward.__module__ = "transformers.models.other"
    assert router_replacement(Router) is None
