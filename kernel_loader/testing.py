"""For packages that declare ops: their sample calls, and a test of their backends."""

from collections.abc import Callable
from typing import Any

import torch

from kernel_loader._dispatch.loader import resolve
from kernel_loader._dispatch.ranking import availability
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.verify import verify
from kernel_loader.extensions.core.checking.case import Benchmark, Case
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.op import Op

__all__ = ["Benchmark", "Case", "conformance_test"]


def conformance_test(op: Op | str) -> Callable[..., None]:
    """A pytest test that holds each backend of an op, or one by its name, to float64.

    Assign it to a name such as `test_my_op`. A backend that cannot run here is skipped; one that
    fails to build, or that is available but refuses every sample, fails.
    """
    import pytest

    if isinstance(op, Op) and REGISTRY.declaration(op.name) is not op:
        REGISTRY.register(op)
    name, extensions = resolve(op.name if isinstance(op, Op) else op)
    declared = REGISTRY.declaration(name)
    has_samples = bool(declared and declared._samples().cases)

    def test(extension: Any) -> None:
        devices = ["cpu", *this_machine().accelerator_types]
        results = [verify(extension, name, torch.device(device)) for device in devices]
        if failures := [f"{r.device}: {failure}" for r in results for failure in r.failures]:
            pytest.fail("\n".join(failures), pytrace=False)
        if not any(result.passed for result in results):
            reasons = "; ".join(dict.fromkeys(str(result.skipped) for result in results))
            broken = any(refusal.broken for refusal in availability(extension, this_machine()))
            unchecked = any(result.refused for result in results) or not has_samples
            (pytest.fail if broken or unchecked else pytest.skip)(reasons)

    names = [extension.name for extension in extensions]
    pytest.mark.parametrize("extension", extensions, ids=names)(test)
    return test
