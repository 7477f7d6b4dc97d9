"""Shapes, strides, alignment and options drawn together, against float64.

Set ATTENTION_EXAMPLES for a longer search. `RandomCall(seed)` rebuilds a failing call.
"""

import os

import pytest

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from kernel_loader.op_builder.isa import supported_isas
from tests.extensions.ops.attention.cpu.random_calls import RandomCall, describe
from tests.extensions.ops.attention.cpu.tools import assert_same, paged_textbook

EXAMPLES = int(os.environ.get("ATTENTION_EXAMPLES", 120))

pytestmark = pytest.mark.usefixtures("nan_in_new_tensors")


def pytest_generate_tests(metafunc):
    remote = metafunc.config.getoption("--target")
    backends = ["cpu"] if remote else [*(f"cpu-{isa}" for isa in supported_isas()), "reference"]
    metafunc.parametrize("backend", backends)


@pytest.fixture
def load(backend, monkeypatch):
    name, _, isa = backend.partition("-")
    monkeypatch.setenv("KERNEL_LOADER_ISA", isa)
    return lambda op: KernelLoader(strict=True).load(f"{op}_{name}")


def for_seeds(count, check):
    """Reports every failing seed, since what they have in common points to the fault."""
    failures = []
    for seed in range(count):
        try:
            check(seed)
        except Exception as error:
            failures.append(f"seed {seed}: {type(error).__name__}: {error}")
    assert not failures, "\n\n".join(failures)


def test_flash_attention(load):
    kernel = load("flash_attention")

    def check(seed):
        call = RandomCall(seed)
        arguments, grad = call.flash_attention()
        found = mismatches(kernel, textbook, with_grad(arguments, grad), call.dtype)
        assert not found, describe(arguments)

    for_seeds(EXAMPLES, check)


def test_paged_attention(load):
    kernel = load("paged_attention")

    def check(seed):
        call = RandomCall(seed)
        arguments = call.paged_attention()
        assert not mismatches(kernel, paged_textbook, arguments, call.dtype), describe(arguments)

    for_seeds(EXAMPLES // 4, check)


def test_kv_cache_write(load):
    kernel = load("kv_cache_write")

    def check(seed):
        arguments = RandomCall(seed).kv_cache_write()
        want = {name: arguments[f"{name}_cache"].clone() for name in "kv"}
        kernel(**arguments)
        for name, cache in want.items():
            for token, slot in enumerate(arguments["slots"].tolist()):
                if slot != -1:
                    cache[divmod(slot, cache.shape[1])] = arguments[name][token]
            assert_same(arguments[f"{name}_cache"], cache)

    for_seeds(EXAMPLES // 4, check)
