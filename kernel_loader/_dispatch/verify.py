"""Holding an extension to its op's formula in float64, on the op's sample calls."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernel_loader._dispatch.candidate import Candidate
from kernel_loader._dispatch.ranking import availability, rank
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.settings import Settings
from kernel_loader.extensions import builtin_ops
from kernel_loader.extensions.core.bases.builtin import ReferenceExtension
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.core.checking.case import Arguments, Case
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.refusal import RefusalError
from kernel_loader.extensions.shared.cpu import CpuExtension


@dataclass
class Verification:
    name: str
    op: str
    device: str
    skipped: str | None = None  # why nothing was checked
    passed: int = 0
    refused: int = 0  # calls beyond the extension's declared limits
    failures: list[str] = field(default_factory=list)


class Subject:
    """One extension alone: no fallback can answer for it, and no self-check speaks first."""

    def __init__(self, extension: _Extension, op: str) -> None:
        declared = REGISTRY.declarations()[op]
        self.extension, self.contract = extension, declared._contract()
        self.samples = declared._samples()
        self.candidate = Candidate(extension, self.contract, False)

    def kernel_for(self, arguments: Arguments) -> Callable[..., Any] | None:
        """A callable with the op's signature; None if it refuses. Raises if it is broken."""
        call = self.contract.bind(**arguments)[0]
        if rank([self.extension], Settings(), this_machine(), call)[0].refusals:
            return None
        try:
            function = self.candidate.function_for(call)
        except RefusalError as error:
            if error.refusal.broken:
                raise
            return None

        def kernel(**given: Any) -> Any:
            _, args, options = self.contract.bind(**given)
            return function(*args, **options)

        return kernel


def verify(
    extension: _Extension, op: str, device: torch.device, dtypes: Sequence[str] | None = None
) -> Verification:
    result = Verification(extension.name, op, str(device), _why_not(extension, op, device))
    if result.skipped:
        return result
    subject = Subject(extension, op)
    try:
        subject.candidate.load()
    except RefusalError as error:
        if error.refusal.broken:
            result.failures.append(f"it does not load: {error}")
        else:
            result.skipped = str(error)
        return result
    for case, dtype, backward in _checks(subject, dtypes):
        found = _check(subject, case, dtype, device, backward)
        label = f"{case}, {dtype}{', backward' * backward}"
        result.failures += [f"{label}: {'; '.join(found)}"] if found else []
        result.passed += found == []
        result.refused += found is None
    if not result.passed and not result.failures:
        result.skipped = "it refuses every sample call"
    return result


def _why_not(extension: _Extension, op: str, device: torch.device) -> str | None:
    if (declared := REGISTRY.declaration(op)) is None:
        return "its op is not declared with kernel_loader.Op, so it has no reference"
    if not declared._samples().cases:
        return "its op declares no samples"
    if extension.devices is not None and device.type not in extension.devices:
        return f"it runs on {' or '.join(extension.devices)} only"
    if refusals := availability(extension, this_machine()):
        return "; ".join(refusal.reason for refusal in refusals)
    return None


def _checks(subject: Subject, dtypes: Sequence[str] | None) -> Iterator[tuple[Case, str, bool]]:
    extension = subject.extension
    # Adapters to others' kernels are held to the rule on ordinary inputs only.
    our_arithmetic = isinstance(extension, (CpuExtension, TritonKernels, ReferenceExtension))
    our_arithmetic |= subject.contract.op not in builtin_ops()
    for case in subject.samples.cases:
        for dtype in case.dtypes:
            if (our_arithmetic or not case.extreme) and (not dtypes or dtype in dtypes):
                yield case, dtype, False
                if case.grad:
                    yield case, dtype, True


def _check(
    subject: Subject, case: Case, dtype: str, device: torch.device, backward: bool
) -> list[str] | None:
    """The broken limits, or None if the call is refused."""
    try:
        arguments = with_grad(case.arguments(dtype, device), case.grad if backward else ())
    except (RuntimeError, TypeError):
        if device.type == "cpu":
            raise
        return None  # the device lacks this dtype
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the samples are odd on purpose
            if (kernel := subject.kernel_for(arguments)) is None:
                return None
            return mismatches(kernel, subject.samples.formula, arguments, dtype)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return [f"raised {type(error).__name__}: {cause}"]
