"""Attention's Triton kernels compile for real GPUs, from the arguments that a launch gives them."""

import re

import pytest
import torch

from kernel_loader import SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.ops.attention.samples.cases import attention_case
from tests.extensions.ops.attention.gpus.gpu_cases import packed_case
from tests.extensions.ops.attention.gpus.pretend import TRITON, case_named, load
from tests.extensions.shared.triton.compiled import (
    TARGETS,
    assembly,
    assert_fits,
    has_wide_loads,
    has_wide_stores,
)

pytestmark = pytest.mark.slow

TRAINING = ["prefill", "backward_queries", "backward_keys"]
WINDOW = {"window": (100, 0), "softcap": 30.0, "sinks": lambda draw: draw(8)}


def run(case, dtype="bfloat16", backward=True):
    out = load(TRITON)(**with_grad(case.arguments(dtype), "qkv" if backward else ""))
    if backward:
        (out[0] if isinstance(out, tuple) else out).sum().backward()


def dense(dim, queries=48, keys=80, batch=2, **options):
    return attention_case(f"head_{dim}", batch, queries, keys, (8, 2), dim, **options)


def assert_is_fast(kernel, target, spills=0):
    assert_fits(kernel, target, spills)
    assert has_wide_loads(kernel), kernel.name
    if target != "gfx942":  # whose matrix units leave a thread 8 adjacent bytes
        assert has_wide_stores(kernel) and "cp.async.cg" in assembly(kernel), kernel.name


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_training_fits_and_uses_the_matrix_units(compiled_for, target, dim):
    kernels = compiled_for(target)
    run(dense(dim, **WINDOW))
    assert [kernel.name for kernel in kernels] == TRAINING
    for kernel in kernels:
        assert_is_fast(kernel, target)
        assert TARGETS[target].matrix_instruction in assembly(kernel)


@pytest.mark.parametrize(
    ("target", "case", "dtype"),
    [
        ("sm90", dense(128, attn_mask=lambda draw: draw.bools(2, 1, 48, 80)), "bfloat16"),
        ("gfx942", dense(64, attn_mask=lambda draw: draw(48, 80), causal=True), "float16"),
        ("sm80", dense(40, dropout_p=0.1, alibi_slopes=lambda draw: draw(8)), "float16"),
        ("sm80", dense(64, causal=True, return_lse=True), "float32"),
        pytest.param("sm90", dense(128, causal=True), "float32", marks=pytest.mark.oldest_triton),
    ],
    ids=["bool mask", "float mask", "dropout and alibi", "float32", "wide float32"],
)
def test_other_options_fit(compiled_for, target, case, dtype):
    kernels = compiled_for(target)
    run(case, dtype)
    assert [kernel.name for kernel in kernels if kernel.name != "survey"] == TRAINING
    for kernel in kernels:
        assert_fits(kernel, target)
        assert "tf32" not in assembly(kernel)
        if kernel.name == "prefill" and dtype != "float32":  # scores never leave the registers
            assert not re.search(r"xf32, #mma\d*> -> tensor<\S+, #blocked", kernel.asm["ttgir"])


@pytest.mark.oldest_triton
@pytest.mark.parametrize("name", ["holes_sinks", "all_options", "decode_all_options", "odd_head"])
def test_the_remaining_branches_compile(compiled_for, name):
    kernels = compiled_for("sm80")
    case, decodes = case_named(name), name.startswith("decode")
    arguments = with_grad(case.arguments("float16"), () if decodes else (*"qkv", "sinks"))
    results = load(TRITON)(**arguments)
    if not decodes:
        sum(x.sum() for x in (results if isinstance(results, tuple) else [results])).backward()
    assert {kernel.name for kernel in kernels} >= {*(["decode", "merge"] if decodes else TRAINING)}


def compiled(kernels):
    return sorted(name for name, _ in {(kernel.name, kernel.hash) for kernel in kernels})


def test_no_length_or_batch_size_recompiles_training(compiled_for):
    kernels = compiled_for("sm90")
    for batch, queries, keys in ((2, 48, 80), (1, 1, 1), (16, 16, 16), (3, 129, 1), (1, 7, 333)):
        run(dense(128, queries, keys, batch, attn_mask=torch.ones(batch, 1, queries, keys) > 0))
    assert compiled(kernels) == sorted([*TRAINING, *["survey"] * 3])  # one for each tile


def test_no_length_recompiles_packed_sequences(compiled_for):
    kernels = compiled_for("sm90")
    for lengths in ([30, 18], [1], [16] * 16, [0, 129, 7]):
        run(packed_case("packed", lengths, lengths, (8, 2), 128, causal=True))
    totals = torch.tensor([0, 0, 20, 50], dtype=torch.int32)[1:]  # not aligned
    unread = dict.fromkeys(("seq_len_info_q", "seq_len_info_kv"), SeqLenInfo._unread(totals, 99))
    arguments = packed_case("packed", [60], [60], (8, 2), 128, causal=True).arguments("bfloat16")
    load(TRITON)(**with_grad(arguments, "q") | unread)
    assert compiled(kernels) == sorted([*TRAINING, "check_sequences", "check_sequences"])
    for kernel in kernels:  # of the two tiles that won on an H100, one spills
        if kernel.name in TRAINING:
            assert_is_fast(kernel, "sm90", spills=56 * (kernel.name == "backward_keys"))
            assert kernel.metadata.num_warps == (8 if kernel.name == "backward_queries" else 4)


@pytest.mark.parametrize("target", TARGETS)
def test_growing_keys_keep_one_fast_decoding_kernel(compiled_for, target):
    kernels = compiled_for(target)
    for batch, queries, keys in ((1, 1, 1), (1, 1, 16), (16, 1, 17), (3, 4, 999), (1, 16, 4096)):
        run(dense(128, queries, keys, batch, causal=True), backward=False)
    assert compiled(kernels) == ["decode", "merge"]
    assert_is_fast(kernels[0], target)
    assert_fits(kernels[1], target)
