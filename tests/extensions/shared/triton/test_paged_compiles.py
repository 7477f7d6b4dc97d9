"""The paged cache's Triton kernels compile for real GPUs."""

import pytest

from kernel_loader.extensions.ops.attention import cache_contract
from kernel_loader.extensions.ops.attention.samples.cache_write import write_case
from kernel_loader.extensions.ops.attention.samples.paged import paged_case
from tests.extensions.ops.attention.gpus.pretend import load
from tests.extensions.shared.triton.compiled import (
    TARGETS,
    assembly,
    assert_fits,
    has_wide_loads,
    has_wide_stores,
)
from tests.extensions.shared.triton.test_attention_compiles import assert_is_fast, compiled

pytestmark = pytest.mark.slow

OPTIONS = {"window": (100, 0), "softcap": 30.0, "sinks": lambda draw: draw(16)}


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(cache_contract, "_checked_on_a_cpu", lambda x: None)


def attend(lengths, queries, heads=(8, 2), dim=128, block_size=16, dtype="bfloat16", **options):
    case = paged_case("paged", lengths, queries, heads, dim, block_size, **options)
    load("paged_attention_triton")(**case.arguments(dtype), check_indices=False)


def has_assertions(kernel):
    return "__assertfail" in assembly(kernel) or "s_trap" in assembly(kernel)


@pytest.mark.parametrize(
    "target", [pytest.param("sm80", marks=pytest.mark.oldest_triton), *[*TARGETS][1:]]
)
def test_one_set_of_fast_kernels_serves_every_length_and_block_size(compiled_for, target):
    kernels = compiled_for(target)
    for lengths, queries, block_size in (
        *(([70, 9], 1, 16), ([1], 1, 1), ([16] * 16, 4, 16), ([3000], 2, 7)),
        *(([64], 64, 16), ([17, 300, 99], 17, 1)),
    ):
        attend(lengths, queries, block_size=block_size)
    assert compiled(kernels) == ["check_pages", "decode", "merge", "prefill"]
    for name, kernel in {kernel.name: kernel for kernel in kernels}.items():
        assert has_assertions(kernel) == (name in ("check_pages", "merge"))
        (assert_fits if has_assertions(kernel) else assert_is_fast)(kernel, target)


@pytest.mark.parametrize(
    ("target", "dim", "dtype"),
    [
        ("sm90", 64, "float16"),
        ("sm80", 256, "bfloat16"),
        ("gfx942", 256, "bfloat16"),
        ("sm90", 128, "float32"),
    ],
)
def test_decoding_large_groups_with_every_option_fits(compiled_for, target, dim, dtype):
    kernels = compiled_for(target)
    attend([200], 1, (16, 2), dim, dtype=dtype, alibi_slopes=lambda draw: draw(16), **OPTIONS)
    assert compiled(kernels) == ["decode", "merge"]
    for kernel in kernels:
        assert_fits(kernel, target)


@pytest.mark.parametrize(
    "target", [pytest.param("sm80", marks=pytest.mark.oldest_triton), *[*TARGETS][1:]]
)
def test_one_kernel_writes_any_number_of_tokens_16_bytes_at_a_time(compiled_for, target):
    kernels = compiled_for(target)
    for tokens, blocks, block_size in ((1, 1, 1), (16, 4, 16), (33, 16, 7)):
        case = write_case("write", range(tokens), (blocks, block_size, 8, 128))
        load("kv_cache_write_triton")(**case.arguments("bfloat16"), check_indices=False)
    assert compiled(kernels) == ["write_tokens"]
    assert_fits(kernels[0], target)
    assert has_wide_loads(kernels[0]) and has_wide_stores(kernels[0]) and has_assertions(kernels[0])
