"""A length between recorded ones is replayed with no recording of its own."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernel_loader import quantize
from kernel_loader._replay.recorder import Recorder
from tests.replay.test_recording import EXACT, Around, compared
from tests.support.replaying import CALLS_TO_LEARN, counting_replays, twins


@pytest.fixture(autouse=True)
def _without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@contextlib.contextmanager
def counting_recordings():
    made, run = [], Recorder.run
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Recorder, "run", lambda *args: made.append(None) or run(*args))
        yield made


def of_length(length, batch=2):
    return lambda: torch.randn(batch, length, 16)


def learned(function, lengths=(5, 9, 14, 23)):
    models = twins(Around(function), replay=True)
    for length in lengths:
        assert compared(*models, CALLS_TO_LEARN, of_length(length))
    return models


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.first(torch.cat([x[:, 1:], x[:, -1:]], 1)),
        lambda m, x: (x @ x.mT).tril().flatten(1) * x.shape[1],
        lambda m, x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    ],
    ids=["slices", "squares", "attention"],
)
def test_a_new_length_is_tried_at_its_second_call(function):
    models = learned(function)
    with counting_recordings() as recordings:
        for length in (11, 13, 20):
            assert len(compared(*models, 4, of_length(length))) == 3
    assert not recordings


@pytest.mark.parametrize("make", [of_length(4), of_length(24), of_length(11, batch=3)])
def test_a_shape_that_is_not_between_them_is_recorded(make):
    models = learned(lambda m, x: x * x)
    with counting_recordings() as recordings:
        assert len(compared(*models, CALLS_TO_LEARN, make)) == 1
    assert len(recordings) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x.clamp(max=100) if x.shape[1] > 12 else x,
        lambda m, x: x * 2 if x.shape[1] % 4 == 0 else x * 3,
        lambda m, x: x[:, : x.shape[1] // 2] * x.shape[1] ** -0.5,
        lambda m, x: F.pad(x, (0, 0, 0, -x.shape[1] % 8)),
        lambda m, x: x[:, -10:] + torch.tensor(x.shape[1]),
    ],
    ids=["threshold", "remainder", "half", "blocks", "window"],
)
def test_code_that_goes_by_the_length_keeps_its_values(function):
    models, draw = twins(Around(function), replay=True), random.Random(0)
    for length in (3, 7, 13, 25, *draw.sample(range(1, 28), 12)):
        compared(*models, CALLS_TO_LEARN, of_length(length))


def test_an_encoder_shares_its_recordings():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    ours, plain = twins(transformers.BertModel(config).eval(), quantize)

    def replays(length, calls):
        ids = torch.randint(50, (calls, 1, length))
        with counting_replays() as ran:
            for each in ids:
                given = dict(input_ids=each, attention_mask=torch.ones_like(each))
                assert_close(ours(**given), plain(**given), **EXACT)
        return len(ran)

    assert all(replays(length, CALLS_TO_LEARN) for length in (8, 20, 31, 60))
    with counting_recordings() as recordings:
        assert [replays(length, 3) for length in (9, 25, 47)] == [2, 2, 2]
    assert not recordings
