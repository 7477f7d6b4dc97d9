"""Checking one extension against float64, by the accuracy rule."""

import pytest

from kernel_loader import KernelLoader, NoKernelError
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad


def samples_of(op):
    return REGISTRY.declaration(op)._samples()


def assert_conforms(name, arguments, dtype, grad=()):
    """Loaded by name, the extension has no fallback that could answer for it."""
    kernel = KernelLoader(strict=True).load(name)
    arguments = with_grad(arguments, grad)
    assert kernel.select(**arguments) == name
    textbook = samples_of(REGISTRY.find(name).op).formula
    found = mismatches(kernel, textbook, arguments, dtype)
    assert not found, found


def assert_case_conforms(name, case, dtype, device="cpu", backward=False):
    """Skips what the extension refuses, unless it is one of ours, which must refuse nothing."""
    ours = name.endswith(("_cpu", "_reference"))
    if case.extreme and not (ours or name.endswith("_triton")):
        pytest.skip("adapters are held to the rule on finite, unit-variance inputs")
    if backward and name.endswith("_cpu") and REGISTRY.find(name)._declaration._contract().writes:
        pytest.skip("a launch that writes in place leaves gradients to the reference")
    try:
        assert_conforms(name, case.arguments(dtype, device), dtype, case.grad if backward else ())
    except NoKernelError as error:
        if ours or " failed: " in str(error):  # broken, not refusing
            raise
        pytest.skip("; ".join(error.reasons[name]))
