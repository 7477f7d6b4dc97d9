"""Every op, extension, instruction set and device that this machine has, against float64."""

import pytest

from kernel_loader._dispatch.ranking import availability
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader.extensions import builtin_ops
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.op_builder.isa import supported_isas
from tests.support.conformance import assert_case_conforms, samples_of


def targets(remote):
    """(extension, device, instruction set) for all that is available, or that --target runs."""
    machine = this_machine()
    devices = ["cpu", *dict.fromkeys(device.type for device in machine.accelerators)]
    isas = [""] if remote else supported_isas()
    for op in builtin_ops():
        for extension in REGISTRY.extensions(op):
            if extension.name.endswith("_cpu"):  # never skipped: a failed build must fail the suite
                yield from ((extension, "cpu", isa) for isa in isas)
            elif not remote and not availability(extension, machine):
                usable = [d for d in devices if d in (extension.devices or devices)]
                yield from ((extension, device, "") for device in usable)


def matrix(remote):
    for extension, device, isa in targets(remote):
        for case in samples_of(extension.op).cases:
            for dtype in case.dtypes:
                for backward in (False, True) if case.grad else (False,):
                    mode = "backward" if backward else "forward"
                    label = f"{extension.name}-{isa or device}-{case}-{dtype}-{mode}"
                    yield pytest.param(extension.name, device, isa, case, dtype, backward, id=label)


def pytest_generate_tests(metafunc):
    rows = list(matrix(metafunc.config.getoption("--target")))
    metafunc.parametrize(("name", "device", "isa", "case", "dtype", "backward"), rows)


def test_matches_float64(name, device, isa, case, dtype, backward, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_ISA", isa)
    assert_case_conforms(name, case, dtype, device, backward)
