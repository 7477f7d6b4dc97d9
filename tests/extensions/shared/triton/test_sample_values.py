"""`sample` in Triton's interpreter."""

import math

import pytest
import torch

from kernel_loader import KernelLoader
from kernel_loader.extensions.ops.sampling.samples import chances, textbook
from tests.extensions.ops.sampling.test_sample import LAST, SLACK, drawn, random_call
from tests.extensions.shared.triton.watching import Touched
from tests.support.conformance import assert_conforms, samples_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of NaN
]
BY_ROW = ("logits", "uniform", "history")


@pytest.fixture
def sample():
    return KernelLoader(strict=True).load("sample_triton")


@pytest.mark.parametrize("case", samples_of("sample").cases, ids=str)
def test_every_sample(case):
    """A drawn row takes the interpreter long, so one stands for all."""
    dtype = case.dtypes[-1]
    given = case.arguments(dtype)
    if "uniform" in given:
        given |= {name: given[name][:1] for name in BY_ROW if name in given}
    assert_conforms("sample_triton", given, dtype)


@pytest.mark.parametrize("seed", range(10))
def test_the_rarest_kept_token_has_its_share(seed, sample):
    """That is where a filter cuts, and its share lies right only if all others before it do."""
    row, options = random_call(seed)
    want = chances(row[:1100].double(), **options)
    token = int(want.masked_fill(want <= 4 * SLACK, 2).argmin())
    end = float(want.cumsum(0)[token])
    inside = [end - float(want[token]) + SLACK, end - SLACK]
    assert drawn(sample, row[:1100], inside, **options).tolist() == [token] * 2, options


def test_ties_are_cut_where_the_nucleus_is_met_exactly(sample):
    assert drawn(sample, torch.zeros(10), [0, LAST], top_p=0.3).tolist() == [7, 9]


@pytest.mark.oldest_triton
def test_parts_of_several_blocks(sample, monkeypatch):
    from kernel_loader.extensions.ops.sampling import triton as launches

    blocks_of = launches._blocks_of
    assert blocks_of(151_936) == 2
    monkeypatch.setattr(launches, "_blocks_of", lambda width: 2)
    logits = torch.randn(1, 3500, generator=torch.Generator().manual_seed(0)).round()
    given = dict(history=torch.tensor([[3499, 5, 5, -1, 3500]]), frequency_penalty=-2.0)
    with Touched() as touched:
        assert torch.equal(sample(logits, **given), textbook(logits, **given))
        given |= dict(uniform=torch.tensor([0.52]), top_p=0.9)
        assert torch.equal(sample(logits, **given), textbook(logits, **given))
    assert not (touched.outside or touched.failed_assertions)


@pytest.mark.parametrize(
    ("row", "uniform", "message"),
    [([0, math.nan], 0, "NaN"), ([-math.inf] * 2, 0, "all -inf"), ([0.0, 1.0], 1, "below 1")],
)
def test_nothing_to_draw_is_an_assertion(sample, row, uniform, message):
    with pytest.raises(Exception, match=message):
        drawn(sample, torch.tensor(row), [uniform])
