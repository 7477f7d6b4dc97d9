"""What measured times say about a call. Consulted once for each kind of call, never per call.

A class of call is a device model, a dtype, features and a coarse size. An extension passes another
only if it wins that class by the margin in geometric mean, and never loses a sample by it. Nor may
it need far more memory, or a win at 1,000 tokens would send 100,000 to a quadratic backend. If the
two share no sample of the class, all samples of that device and dtype count.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kernel_loader._dispatch.text import duration
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine

_MARGIN = 1.1  # a smaller difference may be noise
_SAMPLES_SHOWN = 2


class Entrant(NamedTuple):
    """One extension on one sample call."""

    extension: str
    seconds: float | None  # None if it was rejected
    heavy: bool = False  # its memory outgrows its inputs, so the time may not hold at other sizes
    rejected: str | None = None  # how it failed the reference check
    source: str | None = None  # the digest of its code when it was timed, which 0.1.0 did not keep


class Measurement(NamedTuple):
    op: str
    device: str  # as `device_label` gives it
    dtype: str
    size: str | None
    features: tuple[str, ...]  # sorted
    sample: str
    entrants: tuple[Entrant, ...]  # by priority

    def entrant(self, name: str) -> Entrant | None:
        return next((entrant for entrant in self.entrants if entrant.extension == name), None)


class Evidence:
    """The measurements of one op, device and dtype, as they bear on calls of one class."""

    def __init__(
        self, measurements: Sequence[Measurement], size: str | None, features: Iterable[str]
    ) -> None:
        self._features = frozenset(features)
        # What is heavy with fewer features is heavy with these, even if a small sample hides it.
        self._simpler = [
            m for m in measurements if m.size == size and self._features.issuperset(m.features)
        ]
        alike = [m for m in self._simpler if len(m.features) == len(self._features)]
        # Without samples of the class, or without a size as under torch.compile, all must agree.
        self._scopes = (alike if size is not None else [], measurements)

    def order(self, names: Sequence[str]) -> list[str]:
        """`names`, given by priority, with each that is measurably better moved ahead."""
        waiting, ordered = list(names), []
        while waiting:
            best = waiting[0]
            for name in waiting[1:]:
                if self._overtakes(name, best):
                    best = name
            waiting.remove(best)
            ordered.append(best)
        return ordered

    def describe(self, name: str) -> str | None:
        scopes = (
            [(m.sample, e) for m in scope if (e := m.entrant(name))] for scope in self._scopes
        )
        found = next(filter(None, scopes), [])
        if rejected := next((entrant.rejected for _, entrant in found if entrant.rejected), None):
            return f"rejected by tune: {rejected}"
        times = [f"{duration(entrant.seconds)} on {sample}" for sample, entrant in found]
        if not times:
            return None
        more = f" and {len(times) - _SAMPLES_SHOWN} more" if len(times) > _SAMPLES_SHOWN else ""
        heavy = any(entrant.heavy for _, entrant in found)
        caveat = "; its memory outgrows its inputs" if heavy else ""
        return f"measured {', '.join(times[:_SAMPLES_SHOWN])}{more}{caveat}"

    def _overtakes(self, name: str, other: str) -> bool:
        met = next(filter(None, (list(_meetings(s, name, other)) for s in self._scopes)), [])
        tried = {feature for measurement, _, _ in met for feature in measurement.features}
        if not met or not tried >= self._features or any(a.rejected for _, a, _ in met):
            return False
        if any(b.rejected for _, _, b in met):
            return True
        if any(
            a.heavy and not b.heavy for _, a, b in (*met, *_meetings(self._simpler, name, other))
        ):
            return False
        gains = [b.seconds / a.seconds for _, a, b in met if a.seconds and b.seconds]
        mean = math.exp(sum(map(math.log, gains)) / len(gains))
        return mean > _MARGIN and min(gains) > 1 / _MARGIN


class Choice(NamedTuple):
    """The outcome for one class of call."""

    device: str
    dtype: str
    size: str | None
    features: tuple[str, ...]
    by_priority: str
    winner: str
    times: dict[str, str]  # by extension, in words


class Tuning:
    def __init__(
        self,
        measurements: Iterable[Measurement] = (),
        source_of: Callable[[str], str | None] = lambda name: None,
    ) -> None:
        """`source_of` gives the digest of an extension's code as it is now, if that is known."""
        self.measurements, self._source_of = tuple(measurements), source_of

    def evidence(self, op: str, call: Call, machine: Machine) -> Evidence:
        label = device_label(call, machine) if self.measurements else ""
        return Evidence(_on(self.current(op), label, call.dtype), call.size, call.needs)

    def choices(self, op: str) -> list[Choice]:
        measurements = self.current(op)
        firsts: dict[tuple[object, ...], Measurement] = {}
        for m in measurements:
            firsts.setdefault((m.device, m.dtype, m.size, m.features), m)
        choices = []
        for m in firsts.values():
            evidence = Evidence(_on(measurements, m.device, m.dtype), m.size, m.features)
            names = [entrant.extension for entrant in m.entrants]
            times = {name: evidence.describe(name) or "" for name in names}
            winner = evidence.order(names)[0]
            choices.append(Choice(m.device, m.dtype, m.size, m.features, names[0], winner, times))
        return choices

    def current(self, op: str) -> list[Measurement]:
        """Without the times of extensions that have changed."""
        own = [m for m in self.measurements if m.op == op]
        stale = self._stale(own)
        kept = ((m, [e for e in m.entrants if (e.extension, e.source) not in stale]) for m in own)
        return [m._replace(entrants=tuple(entrants)) for m, entrants in kept if entrants]

    def outdated(self) -> list[str]:
        return sorted({name for name, _ in self._stale(self.measurements)})

    def _stale(self, measurements: Iterable[Measurement]) -> set[tuple[str, str | None]]:
        timed = {(e.extension, e.source) for m in measurements for e in m.entrants if e.source}
        return {(name, then) for name, then in timed if self._source_of(name) not in (then, None)}


UNTUNED = Tuning()


def device_label(call: Call, machine: Machine) -> str:
    """Names the model of an accelerator, since one machine may have several."""
    device = None if call.device == "cpu" else machine.device(call.device, call.device_index)
    return f"{call.device} {device}" if device else call.device


def _on(measurements: Iterable[Measurement], device: str, dtype: str) -> list[Measurement]:
    return [m for m in measurements if (m.device, m.dtype) == (device, dtype)]


def _meetings(
    measurements: Iterable[Measurement], name: str, other: str
) -> Iterable[tuple[Measurement, Entrant, Entrant]]:
    for measurement in measurements:
        if (a := measurement.entrant(name)) and (b := measurement.entrant(other)):
            yield measurement, a, b
