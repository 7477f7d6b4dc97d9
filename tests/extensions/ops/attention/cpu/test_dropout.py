"""With equal scores and the identity as v, the output is the dropout pattern itself."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kernel_loader import KernelLoader, SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.extensions.ops.attention.cpu.tools import assert_same, inputs, results


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def seeded(function, seed=7):
    def call(*args, **kwargs):
        torch.manual_seed(seed)
        return function(*args, **kwargs)

    return call


def identity(k):
    """One value for each key, so that the output holds the weights."""
    keys = k.shape[-3]
    return torch.eye(keys, dtype=k.dtype)[:, None].expand(*k.shape[:-1], keys)


def weights(attention, p, queries=128, keys=256):
    q, k = torch.zeros(3, queries, 4, 8), torch.zeros(3, keys, 2, 8)
    return attention(q, k, identity(k), dropout_p=p) * keys


def assert_rate(events, rate):
    """Within five standard deviations."""
    spread = (rate * (1 - rate) / events.numel()) ** 0.5
    assert abs(events.double().mean() - rate) < 5 * spread


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_the_rate_is_p_and_the_mean_is_kept(attention, p):
    found = weights(attention, p)
    assert_rate(found == 0, p)
    kept = found[found != 0]
    torch.testing.assert_close(kept, torch.full_like(kept, 1 / (1 - p)), rtol=0.01 * p, atol=1e-6)


@pytest.mark.parametrize("queries", [1, 128])
def test_p_of_one_drops_everything(attention, draw, queries):
    arguments = with_grad(inputs(draw, queries), "qkv") | {"dropout_p": 1.0}
    assert not any(x.any() for x in results(attention, arguments))


@pytest.mark.parametrize("queries", [2, 128])
def test_positions_are_independent(attention, queries):
    kept = weights(attention, 0.5, queries) != 0
    for dim, size in enumerate(kept.shape):
        for lag in (lag for lag in (1, 2, 3, 4, 8, 16, 32, 64, 96, 128) if lag < size):
            first, second = (kept.narrow(dim, start, size - lag) for start in (0, lag))
            assert_rate(first == second, 0.5)
    step = kept[:, 1:] ^ kept[:, :-1]
    assert_rate(step[..., 1:] ^ step[..., :-1], 0.5)  # no row pattern combined with a column one
    assert_rate(kept[:, 1:, :, 1:] == kept[:, :-1, :, :-1], 0.5)
    assert_rate(kept[:, 1:, :, :-1] == kept[:, :-1, :, 1:], 0.5)


def test_no_row_repeats_another_nor_a_shifted_one(attention):
    rows = torch.cat([seeded(weights, seed)(attention, 0.5) != 0 for seed in (0, 1)]).flatten(0, 2)
    runs = (rows.unfold(1, 56, 1).long() << torch.arange(56)).sum(-1)
    assert runs.unique().numel() == runs.numel()


def test_packed_sequences_get_patterns_of_their_own(attention):
    x = torch.zeros(256, 1, 8)
    v = torch.eye(128).repeat(2, 1)[:, None]
    kept = attention(x, x, v, SeqLenInfo.from_lengths([128, 128]), dropout_p=0.5) != 0
    assert_rate(kept[:128] == kept[128:], 0.5)


def test_the_pattern_follows_torchs_generator(attention):
    first, following = seeded(weights)(attention, 0.5), weights(attention, 0.5)
    assert_same([seeded(weights)(attention, 0.5), weights(attention, 0.5)], [first, following])
    assert_rate(first == following, 0.5)
    assert_rate(first == seeded(weights, 8)(attention, 0.5), 0.5)


def test_without_dropout_the_generator_is_left_alone(draw):
    state = torch.get_rng_state()
    results(KernelLoader().load("flash_attention"), with_grad(inputs(draw), "qkv"))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_pattern(draw, backend, reentrant):
    kernel = KernelLoader().load(f"flash_attention_{backend}")

    def layers(x):
        return kernel(kernel(x, x, x, dropout_p=0.5), x, x, dropout_p=0.5, causal=True)

    def gradient(function, x):
        x = x.clone().requires_grad_()
        seeded(function)(x).square().sum().backward()
        return x.grad

    x = draw(2, 40, 2, 8)
    replayed = gradient(lambda x: checkpoint(layers, x, use_reentrant=reentrant), x)
    assert_same(replayed, gradient(layers, x))


def option_sets(draw, queries, keys):
    return {
        "plain": {},
        "causal": {"causal": True, "return_lse": True},
        "scores": {"window": (70, 9), "softcap": 4.0, "sinks": draw(4), "attn_mask": draw(keys)},
        "padded": {
            "seq_len_info_q": SeqLenInfo.materialize(draw.bools(2, queries)),
            "seq_len_info_kv": SeqLenInfo.materialize(draw.bools(2, keys)),
        },
    }


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("queries", [3, 101])
@pytest.mark.parametrize("options", ["plain", "causal", "scores", "padded"])
def test_values_and_gradients_match_float64_with_the_same_pattern(
    attention, dtype, queries, options
):
    draw, keys, p = Draw(0, getattr(torch, dtype)), 203, 0.25
    arguments = inputs(draw, queries, keys, dim=24) | option_sets(draw, queries, keys)[options]

    def kernel(**given):
        return seeded(attention)(**given, dropout_p=p)

    flat = {"q": arguments["q"] * 0, "v": identity(arguments["k"]), "return_lse": False}
    kept = kernel(**arguments | flat) != 0

    def with_pattern(v, return_lse=False, **given):
        found, lse = textbook(**given, v=identity(given["k"]), return_lse=True)
        out = torch.einsum("bihj,bjhd->bihd", found * kept / (1 - p), v.repeat_interleave(2, 2))
        return (out, lse) if return_lse else out

    arguments = with_grad(arguments, [*"qkv", "sinks", "attn_mask"])
    assert mismatches(kernel, with_pattern, arguments, dtype) == []
