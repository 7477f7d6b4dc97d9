"""`patch` against eager attention and stock layers, on every architecture that can be built.

calls.json has the calls of one forward pass of each. After a change that is meant to alter them,
run this with `WRITE_CALLS=1`, and read the difference.
"""

import collections
import contextlib
import json
import os
import warnings
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from kernel_loader import describe, patch, record_calls  # noqa: E402
from tests.support import architectures  # noqa: E402
from tests.support.dropins import OURS  # noqa: E402
from tests.support.plain_models import ours_first  # noqa: E402, F401

pytestmark = pytest.mark.slow

TOLERANCE = 1e-3  # of the largest value: rounding reaches 1e-4 here, and a wrong mask 1e-1
# About nine tenths of what transformers 5.27 gives, so that a builder that breaks is noticed.
LEAST = {"served": 280, "forward": 335, "padded": 335, "gradients": 335, "logits_to_keep": 210}
LEAST.update({"dynamic cache": 225, "static cache": 225, "flattened": 150})
NOT_FLATTENED = ("llama4", "llama4_text")  # they count chunks from the start of a row
CALLS = Path(__file__).with_name("calls.json")
RELEASE = ".".join(transformers.__version__.split(".")[:2])
WRITES = bool(os.environ.get("WRITE_CALLS"))


@pytest.fixture(scope="module")
def counts():
    return collections.Counter()


@pytest.fixture(scope="module")
def known_calls():
    """By model type, for this release of transformers."""
    known = json.loads(CALLS.read_text()).get(RELEASE, {})
    yield known
    if WRITES:
        CALLS.write_text(json.dumps({RELEASE: known}, indent=0, sort_keys=True) + "\n")


def summary(calls):
    """Without those that depend on which experts are hit."""
    ops = collections.Counter(name.rpartition("_")[0] for name in calls.counts.elements())
    of_experts = ("linear", "grouped_linear", "moe_route", "silu_and_mul", "gelu_and_mul")
    for op in of_experts if "moe_dispatch" in ops else ():
        del ops[op]
    return ", ".join(f"{count} {op}" for op, count in sorted(ops.items()))


@pytest.mark.usefixtures("ours_first", "registry")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", architectures.MODEL_TYPES)
def test_patch_matches_eager(model_type, counts, known_calls):
    counts["tried"] += 1
    try:
        model, expected = architectures.build(model_type)
    except Exception as error:
        pytest.skip(f"{error!r:.100}")
    if model_type in NOT_FLATTENED:
        expected.pop("flattened", None)

    errors, served, is_served = {}, {}, False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch(model)
        for name, want in expected.items():
            torch.manual_seed(0)
            # Counting makes each call slower.
            with contextlib.nullcontext() if is_served else record_calls() as served[name]:
                got = architectures.RUNS[name](model)
            is_served = is_served or OURS in served[name].counts
            assert got.shape == want.shape, name
            errors[name] = float((got - want).abs().max() / want.abs().max().clamp(min=1e-3))
    assert not {name: error for name, error in errors.items() if not error <= TOLERANCE}

    if WRITES:
        known_calls[model_type] = summary(served["forward"])
    assert not known_calls or summary(served["forward"]) == known_calls[model_type]
    weighted = (layer for layer in model.modules() if layer._parameters and not layer._modules)
    names = {type(layer).__name__ for layer in weighted if layer.forward.__name__ == "forward"}
    assert names <= {*describe(model).split()}

    told = [str(one.message) for one in caught if "kernel-loader" in str(one.message)]
    assert all("does not speed them up" in message for message in told), told
    assert len(told) <= 1 if is_served else len(told) == 1, told
    counts.update([*expected, *["served"] * is_served])


def test_most_architectures_were_compared(counts):
    if counts["tried"] < len(architectures.MODEL_TYPES):
        pytest.skip("only some architectures were selected")
    print(dict(counts))
    assert not {name: counts[name] for name, least in LEAST.items() if counts[name] < least}
