"""The steps of the convolution and of the two recurrences in Triton's interpreter."""

import pytest

from kernel_loader.extensions.ops.recurrent.samples import delta_case, scan_case
from tests.support.conformance import assert_conforms, samples_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of overflow
]
RECURRENCES = ("step", "odd_steps", "transposed")
STEPS = {
    "causal_conv1d": ("step", "shortest_state", "channels_first", "one_tap", "many_channels"),
    "gated_delta_rule": RECURRENCES,
    "selective_scan": RECURRENCES,
}


@pytest.mark.oldest_triton
@pytest.mark.parametrize("op", STEPS)
def test_the_samples_that_are_steps(op):
    cases = {case.name: case for case in samples_of(op).cases}
    for case in map(cases.__getitem__, STEPS[op]):
        for dtype in case.dtypes:
            assert_conforms(f"{op}_triton", case.arguments(dtype), dtype)


@pytest.mark.parametrize(
    ("op", "case"), [("gated_delta_rule", delta_case), ("selective_scan", scan_case)]
)
def test_strong_gates_on_a_state_of_several_tiles(op, case):
    arguments = case("wide", (1, 5), (1, 2, 130, 40), spread=30.0).arguments("float32")
    assert_conforms(f"{op}_triton", arguments, "float32")
