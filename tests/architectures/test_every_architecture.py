"""`patch` against eager attention and stock layers, on every architecture that can be built."""

import collections
import warnings

import pytest
import torch

pytest.importorskip("transformers")

from kernel_loader._dispatch.kernel import Kernel
from kernel_loader.integrations.transformers import patch
from tests.support import architectures
from tests.support.dropins import OURS

pytestmark = pytest.mark.slow

TOLERANCE = 1e-3  # of the largest value: rounding reaches 1e-4 here, and a wrong mask 1e-1
# About nine tenths of what transformers 5.27 gives, so that a builder that breaks is noticed.
LEAST = {"served": 280, "forward": 335, "padded": 335, "gradients": 335, "logits_to_keep": 210}
LEAST.update({"dynamic cache": 225, "static cache": 225, "flattened": 150})
# These keep cu_seq_lens_q from the attention function, or count chunks from the start of a row.
NOT_FLATTENED = ("falcon", "nemotron", "stablelm", "llama4", "llama4_text")


@pytest.fixture(scope="module")
def counts():
    return collections.Counter()


@pytest.fixture
def extensions(monkeypatch):
    """The names of those that have served a call."""
    monkeypatch.setenv("KERNEL_LOADER_PREFER", "*_cpu")
    names, call = set(), Kernel.__call__

    def recording(self, /, *args, **kwargs):
        names.add(self.select(*args, **kwargs))
        return call(self, *args, **kwargs)

    monkeypatch.setattr(Kernel, "__call__", recording)
    return names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", architectures.MODEL_TYPES)
def test_patch_matches_eager(model_type, counts, extensions, registry):
    counts["tried"] += 1
    try:
        model, expected = architectures.build(model_type)
    except Exception as error:
        pytest.skip(f"{error!r:.100}")
    if model_type in NOT_FLATTENED:
        expected.pop("flattened", None)

    errors = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch(model)
        for name, want in expected.items():
            torch.manual_seed(0)
            got = architectures.RUNS[name](model)
            assert got.shape == want.shape, name
            errors[name] = float((got - want).abs().max() / want.abs().max().clamp(min=1e-3))
    assert not {name: error for name, error in errors.items() if not error <= TOLERANCE}

    told = [str(one.message) for one in caught if "kernel-loader" in str(one.message)]
    assert all("does not speed them up" in message for message in told), told
    assert len(told) <= 1 if OURS in extensions else len(told) == 1, told
    counts.update([*expected, *["served"] * (OURS in extensions)])


def test_most_architectures_were_compared(counts):
    if counts["tried"] < len(architectures.MODEL_TYPES):
        pytest.skip("only some architectures were selected")
    print(dict(counts))
    assert not {name: counts[name] for name, least in LEAST.items() if counts[name] < least}
