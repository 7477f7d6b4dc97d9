"""`latent_attention` on drawn calls, and on bad ones."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_loader import KernelLoader
from kernel_loader.extensions.ops.attention.samples.latent import latent_case
from tests.support.conformance import assert_conforms

OURS = "latent_attention_cpu"


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.data())
def test_any_sizes_and_options(data):
    def size(least, most):
        return data.draw(st.integers(least, most))

    format = data.draw(st.sampled_from([None, "q8_0", "q4_1"]))
    shape = batch, _, keys, _ = size(1, 3), size(1, 6), size(1, 210), size(1, 19)
    head = 32 * size(1, 2) if format else size(1, 40), size(0, 35), size(1, 9), size(1, 35)
    lengths = [size(0, keys) for _ in range(batch)] if size(0, 1) else None
    window = (size(-1, 120), size(-1, 2)) if size(0, 1) else None
    mask, causal, sinks = "bool" if size(0, 1) else None, bool(size(0, 1)), bool(size(0, 1))
    case = latent_case(
        "drawn", shape, head, format, lengths, mask, sinks, causal=causal, window=window
    )
    assert_conforms(OURS, case.arguments("float32"), "float32", ())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("latent", lambda x: x[:1]),
        ("rope", lambda x: x[:, 1:]),
        ("weight", lambda x: x[1:]),
        ("cu_seqlens", lambda x: 9 * x),
        ("attn_mask", lambda x: x[..., 1:]),
    ],
)
@pytest.mark.parametrize("backend", [OURS, "latent_attention_reference"])
def test_a_bad_argument_is_named(backend, name, change):
    case = latent_case("bad", (2, 1, 5, 2), (8, 4, 2, 4), lengths=(5, 3), mask="bool")
    arguments = case.arguments("float32")
    with pytest.raises(ValueError, match=name):
        KernelLoader().load(backend)(**arguments | {name: change(arguments[name])})
