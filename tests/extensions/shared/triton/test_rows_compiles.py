"""The norms, gated activations, rotary embedding and softmax, compiled for GPUs and never run."""

import re

import pytest
import torch

from tests.extensions.ops.rows.calls import load
from tests.extensions.shared.triton.compiled import (
    TARGETS,
    assembly,
    assert_fits,
    has_wide_loads,
    has_wide_stores,
)

pytestmark = pytest.mark.slow
SOFTMAX = "scaled_masked_softmax"


def learned(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def fixed(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def norm(op, width, dtype=torch.bfloat16, rows=40):
    x, weight = learned(rows, width, dtype=dtype), learned(width, dtype=dtype)
    others = {"layer_norm": (weight, weight), "add_rms_norm": (x, weight), "rms_norm": (weight,)}
    return op, x, *others[op]


def rotary(dim, pairs, interleaved, length=6):
    tables = [fixed(1, length, 2 * pairs)[..., :pairs]] * 2
    return "rotary_embedding", learned(2, length, 3, dim), *tables, interleaved


def softmax(width, mask_dtype, causal, rows=6):
    mask = mask_dtype and fixed(2, 1, 1, width, dtype=mask_dtype)
    return SOFTMAX, learned(2, 3, rows, width), mask, 0.5, causal


TYPICAL = {
    "layer_norm": norm("layer_norm", 4096),
    "add_rms_norm": norm("add_rms_norm", 4096),
    "silu": ("silu_and_mul", *learned(8, 2 * 11008).chunk(2, -1)),
    "rotary": rotary(128, 64, False),
    "softmax": softmax(4096, None, True),
}
# These need the most registers and shared memory.
WIDEST = {
    "add_rms_norm": norm("add_rms_norm", 8192, torch.float32),
    "softmax": softmax(16384, torch.bool, True),
}
# With those, they reach every branch of every kernel.
OTHERS = {
    "heads": norm("rms_norm", 72, torch.float16),
    "no_weight": ("layer_norm", learned(3, 1000, dtype=torch.float32)),
    "split_norm": norm("layer_norm", 20000),
    "gelu": ("gelu_and_mul", learned(8, 1000), learned(8, 1000)),
    "tanh": ("gelu_and_mul", learned(8, 1000), learned(8, 1000), "tanh"),
    "interleaved": rotary(80, 16, True),
    "split_rotary": rotary(2048, 1024, False),
    "split_softmax": softmax(20000, torch.float32, False),
}
UNALIGNED = {
    "odd": norm("add_rms_norm", 4095),
    "transposed": (SOFTMAX, learned(8191, 4).t()),
    "past_int32": ("rms_norm", learned(1, 1).expand(2**31, 1)),
}


def run(op, *args):
    outputs = load(op, "triton")(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.grad(outputs, args[0], [out.detach() for out in outputs])


def assert_moves_16_bytes_at_once(kernels, target, call):
    run(*call)
    assert len(kernels) >= 2
    for kernel in kernels:
        assert_fits(kernel, target)
        assert has_wide_loads(kernel), kernel.name
        if not kernel.name.endswith(("_statistics", "_totals")):  # a few numbers for each row
            assert has_wide_stores(kernel), kernel.name
        assert not re.search(r"\b(atom|red)\.|_atomic_", assembly(kernel)), "not deterministic"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("call", TYPICAL.values(), ids=TYPICAL)
def test_typical_calls(compiled_for, target, call):
    assert_moves_16_bytes_at_once(compiled_for(target), target, call)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("call", WIDEST.values(), ids=WIDEST)
def test_the_widest_rows_of_one_program(compiled_for, target, call):
    assert_moves_16_bytes_at_once(compiled_for(target), target, call)


@pytest.mark.parametrize("call", OTHERS.values(), ids=OTHERS)
def test_the_other_branches(compiled_for, call):
    assert_moves_16_bytes_at_once(compiled_for("sm90"), "sm90", call)


@pytest.mark.parametrize("call", UNALIGNED.values(), ids=UNALIGNED)
def test_unaligned_rows_fit(compiled_for, call):
    kernels = compiled_for("sm90")
    run(*call)
    assert len(kernels) >= 2
    for kernel in kernels:
        assert_fits(kernel, "sm90")


@pytest.mark.oldest_triton
def test_another_count_of_rows_compiles_nothing(compiled_for):
    kernels, compiled = compiled_for("sm90"), []
    for rows in (1, 16, 37):
        calls = norm("add_rms_norm", 4096, rows=rows), softmax(4096, None, True, rows)
        for call in (*calls, rotary(128, 64, False, rows), TYPICAL["silu"]):
            run(*call)
        compiled.append({kernel.hash for kernel in kernels})
    assert len(compiled[0]) == 7 and compiled[-1] == compiled[0]
