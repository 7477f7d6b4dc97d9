"""The optimizers' kernels, compiled for real GPUs and never run."""

import re

import pytest

from kernel_loader import KernelLoader
from kernel_loader.extensions.ops.optimizers.cases import list_case
from tests.extensions.shared.triton.compiled import TARGETS, assembly, assert_fits
from tests.support.conformance import samples_of

pytestmark = pytest.mark.slow
LAUNCHES = {"adam_step": 1, "sgd_step": 1, "lamb_step": 3, "grad_norm": 2}
# With the bytes that the first launch loads and the last one stores, for each element.
CALLS = [
    ("adam_step", "device_settings_masters", "bfloat16", 16, 14),
    ("sgd_step", "nesterov", "float16", 6, 4),
    ("lamb_step", "plain", "float32", 16, 12),
    ("grad_norm", "plain", "bfloat16", 2, 0),
]
OTHER_BRANCHES = [
    ("adam_step", "amsgrad", "float32", 20, 16),
    ("adam_step", "plain", "bfloat16", 8, 6),
    ("sgd_step", "no_momentum", "float32", 8, 4),
    ("sgd_step", "device_settings_masters", "float16", 12, 10),
    ("lamb_step", "device_settings_masters", "bfloat16", 16, 14),
    ("grad_norm", "plain", "float32", 4, 0),
]


def run(op, name, dtype):
    case = next(case for case in samples_of(op).cases if case.name == name)
    KernelLoader(strict=True).load(f"{op}_triton")(**case.arguments(dtype))


def bytes_in_vectors(kernel, nvidia, amd):
    """That a thread moves, 16 at a time."""
    wide = rf"{nvidia}\.global\S*\.(?:v4\.\w32|v2\.\w64)|(?:global|buffer)_{amd}_dwordx4"
    return 16 * len(re.findall(wide, assembly(kernel)))


@pytest.mark.parametrize(
    ("target", "op", "name", "dtype", "loaded", "stored"),
    [
        *(pytest.param("sm90", *call, marks=pytest.mark.oldest_triton) for call in CALLS),
        *((target, *call) for target in TARGETS if target != "sm90" for call in CALLS),
        *(("sm90", *call) for call in OTHER_BRANCHES),
    ],
)
def test_every_list_moves_in_vectors(target, op, name, dtype, loaded, stored, compiled_for):
    kernels = compiled_for(target)
    run(op, name, dtype)
    assert len(kernels) == LAUNCHES[op]
    for kernel in kernels:
        assert_fits(kernel, target)
        assert not re.search(r"\batom\.|\bred\.|_atomic_", assembly(kernel))
    elements = 32 if op == "grad_norm" else 8
    assert bytes_in_vectors(kernels[0], "ld", "load") >= loaded * elements
    assert bytes_in_vectors(kernels[-1], "st", "store") >= stored * elements


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_aligned_chunks_move_in_vectors(dtype, compiled_for):
    """A hint of alignment that reached the other chunks would fault on a GPU."""
    kernels = compiled_for("sm90")
    run("adam_step", "amsgrad" if dtype == "float32" else "plain", dtype)
    lists, bits = (5, 32) if dtype == "float32" else (4, 16)
    masked = re.findall(r"@%p\d+ ld\.global(\S+)", assembly(kernels[0]))
    assert masked == [f".b{bits}"] * lists * 4


def test_new_lists_and_settings_compile_nothing(compiled_for):
    kernels, step = compiled_for("sm90"), KernelLoader(strict=True).load("lamb_step_triton")
    for count, size, number in [(1, 1, 1), (16, 8192, 0), (3, 70001, 16)]:
        settings = dict(step=count, lr=number, betas=(0, 0.5), eps=number, weight_decay=number)
        case = list_case("any", [(size,)] * count, ("exp_avgs", "exp_avg_sqs"), **settings)
        step(**case.arguments("float32"))
    assert len({kernel.hash for kernel in kernels}) == LAUNCHES["lamb_step"]


@pytest.mark.parametrize(
    "target", [pytest.param("sm90", marks=pytest.mark.oldest_triton), "gfx942"]
)
def test_one_kernel_writes_any_captured_table(target, compiled_for, monkeypatch):
    from kernel_loader.extensions.ops.optimizers.triton import table

    kernels = compiled_for(target)
    monkeypatch.setattr(table, "_is_capturing", lambda on: True)
    table.table_of([list_case("any", [(1,), (16,)] * 50, ()).arguments("float32")["grads"]], 8)
    assert len(kernels) == 3
    assert len({kernel.hash for kernel in kernels}) == 1
    assert_fits(kernels[0], target)
