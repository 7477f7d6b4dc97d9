"""Timing an op's extensions against each other, on its sample calls and benchmark rows."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kernel_loader._cli.measuring.measure import timed_call
from kernel_loader._cli.measuring.timing import Stopwatch, Thunk
from kernel_loader._dispatch.ranking import availability, rank
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.settings import Settings
from kernel_loader._dispatch.tuning.evidence import Entrant, Measurement, device_label
from kernel_loader._dispatch.verify import Subject, verify
from kernel_loader.extensions.core.arguments import tensors_in
from kernel_loader.extensions.core.bases.builtin import ReferenceExtension
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import Arguments, Case, benchmarks_for
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.refusal import RefusalError
from kernel_loader.extensions.core.requirements import Package
from kernel_loader.extensions.core.torch_private import TorchDispatchMode

_HEAVY = 4  # a temporary this many times the largest input or output grows faster than they do


class Sample(NamedTuple):
    case: Case
    dtype: str
    backward: bool


class Contest:
    """The extensions of one op that could serve on one device."""

    def __init__(self, op: str, settings: Settings, stopwatch: Stopwatch) -> None:
        self.op, self._stopwatch = op, stopwatch
        self._device = torch.device(stopwatch.device)
        declared = REGISTRY.declarations()[op]
        self._contract, self._samples = declared._contract(), declared._samples()
        self._subjects = {
            extension.name: Subject(extension, op)
            for extension in REGISTRY.extensions(op)
            if not settings.disables(extension.name)
            and (extension.devices is None or self._device.type in extension.devices)
            # A reference with a cost to warn of never overtakes, and may not fit the larger rows.
            and not (self._contract.reference_cost and isinstance(extension, ReferenceExtension))
            and not availability(extension, this_machine())
        }
        self._failures: dict[tuple[str, str], list[str]] = {}
        self.unused = set(self._subjects)  # those that have served no sample so far

    def samples(self, dtypes: Sequence[str] | None) -> list[Sample]:
        """None if there is nothing to choose between."""
        if len(self._subjects) < 2:
            return []
        cases = [case for case in self._samples.cases if not case.extreme]
        calls = [(case, False) for case in cases] + [(case, True) for case in cases if case.grad]
        rows = benchmarks_for(self._samples.benchmarks, self._device.type)
        calls += [(row.case, row.backward) for row in rows]
        calls = list({(id(case), backward): (case, backward) for case, backward in calls}.values())
        return [
            Sample(case, dtype, backward)
            for case, backward in calls
            for dtype in case.dtypes
            if not dtypes or dtype in dtypes
        ]

    def packages(self) -> list[str]:
        """The distributions whose upgrade would outdate the times."""
        needs = (need for s in self._subjects.values() for need in s.extension._requires)
        plugins = filter(None, map(REGISTRY.distribution_of, self._subjects))
        return [*(need.distribution for need in needs if isinstance(need, Package)), *plugins]

    def measure(self, sample: Sample) -> Measurement | None:
        """None if the sample is empty or too large, or fewer than two extensions accept it."""
        try:
            return self._measure(sample)
        except torch.OutOfMemoryError:
            return None

    def _measure(self, sample: Sample) -> Measurement | None:
        case, dtype, backward = sample
        arguments = with_grad(case.arguments(dtype, self._device), case.grad if backward else ())
        if any(tensor.numel() == 0 for tensor in tensors_in(arguments)):
            return None
        with torch.set_grad_enabled(backward):
            call, args, options = self._contract.bind(**arguments)
            extensions = (subject.extension for subject in self._subjects.values())
            ranked = [v.extension.name for v in rank(extensions, Settings(), this_machine(), call)]
            calls = dict(self._calls(ranked, arguments))
            if len(calls) < 2:
                return None
            entrants = {}
            for name, timed in calls.items():
                noted = any(self._subjects[name].extension._notes(call, *args, **options))
                entrants[name] = self._admit(name, timed, arguments, dtype, noted)
            admitted = {name: calls[name] for name, e in entrants.items() if not e.rejected}
            for name, timing in self._stopwatch.by_turns(admitted).items():
                entrants[name] = entrants[name]._replace(seconds=float(f"{timing.best:.4g}"))
        kind = (device_label(call, this_machine()), dtype, call.size, tuple(sorted(call.needs)))
        return Measurement(self.op, *kind, case.name, tuple(entrants.values()))

    def _calls(self, names: list[str], arguments: Arguments) -> Iterator[tuple[str, Thunk]]:
        for name in names:
            try:
                kernel = self._subjects[name].kernel_for(arguments)
            except RefusalError:  # the loader passes over a broken one by itself, with a warning
                continue
            if kernel is not None:
                self.unused.discard(name)
                yield name, timed_call(functools.partial(kernel, **arguments), arguments)

    def _admit(self, name: str, call: Thunk, given: Arguments, dtype: str, noted: bool) -> Entrant:
        """Runs the call once. `noted` is whether the extension says that it copies or expands."""
        if (name, dtype) not in self._failures:
            extension = self._subjects[name].extension
            self._failures[name, dtype] = verify(extension, self.op, self._device, [dtype]).failures
        if failures := self._failures[name, dtype]:
            return Entrant(name, None, rejected=failures[0])
        try:
            with _Allocations() as allocations:
                result = call()
        except Exception as error:  # such as running out of memory on a larger row
            cause = str(error).strip().partition("\n")[0]
            return Entrant(name, None, rejected=f"raised {type(error).__name__}: {cause}")
        usual = max(map(_stored_elements, tensors_in([given, result])))
        return Entrant(name, None, noted or allocations.largest > _HEAVY * usual)


class _Allocations(TorchDispatchMode):
    """Finds the most elements in any tensor that an operator returns."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.largest = max([self.largest, *map(_stored_elements, tensors_in(result))])
        return result


def _stored_elements(tensor: torch.Tensor) -> int:
    """An expanded view counts once."""
    return torch.Size(n for n, s in zip(tensor.shape, tensor.stride(), strict=True) if s).numel()
