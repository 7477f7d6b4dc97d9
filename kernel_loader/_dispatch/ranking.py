"""Ranking: a pure function of the extensions, the settings, the machine, the call and its times."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from kernel_loader._dispatch.settings import Settings
from kernel_loader._dispatch.tuning.evidence import Evidence
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.refusal import Refusal, refusal_from
from kernel_loader.op_builder.environment import SettingError

HARDWARE_CHECK = "the hardware check"


class Verdict(NamedTuple):
    extension: _Extension
    priority: float  # for this call
    refusals: tuple[Refusal, ...]  # none means that it may serve, if it loads

    @property
    def broken(self) -> bool:
        """It would serve, were it not broken."""
        return bool(self.refusals) and all(refusal.broken for refusal in self.refusals)

    @property
    def lacks_hardware(self) -> bool:
        return any(refusal.no_hardware for refusal in self.refusals)


def rank(
    extensions: Iterable[_Extension], settings: Settings, machine: Machine, call: Call | None = None
) -> list[Verdict]:
    """Best first. With no call, the verdicts are about the machine's main device."""
    return in_rank_order((_judge(e, settings, machine, call) for e in extensions), settings)


def in_rank_order(verdicts: Iterable[Verdict], settings: Settings) -> list[Verdict]:
    def order(verdict: Verdict) -> tuple[int, float, str]:
        name = verdict.extension.name
        return settings.preference(name), -verdict.priority, name

    return sorted(verdicts, key=order)


def by_measurement(ranked: list[Verdict], settings: Settings, evidence: Evidence) -> list[Verdict]:
    """Reorder those that may serve, among those that are equally preferred."""
    able = {verdict.extension.name: verdict for verdict in ranked if not verdict.refusals}
    groups = itertools.groupby(able, settings.preference)
    names = (name for _, group in groups for name in evidence.order(list(group)))
    return [verdict if verdict.refusals else able[next(names)] for verdict in ranked]


def availability(extension: _Extension, machine: Machine) -> tuple[Refusal, ...]:
    """Why the extension can serve nothing on this machine."""
    try:
        if refusals := tuple(extension._machine_refusals(machine)):
            return refusals
        if _overrides(extension, "is_hardware_available", "is_available"):  # noqa: SIM102
            if not extension.is_hardware_available():
                return (Refusal("its hardware is not available", no_hardware=True),)
    except SettingError:
        raise
    except Exception as error:
        return (refusal_from(error, HARDWARE_CHECK),)
    if _overrides(extension, "assert_hardware_compatible", "assert_compatible"):
        try:
            extension.assert_hardware_compatible()
        except Exception as error:
            return (Refusal(str(error) or f"incompatible hardware ({type(error).__name__})"),)
    return ()


def _judge(
    extension: _Extension, settings: Settings, machine: Machine, call: Call | None
) -> Verdict:
    if settings.disables(extension.name):
        return Verdict(extension, extension.priority, (Refusal("disabled"),))
    refusals = availability(extension, machine)
    if not all(refusal.broken for refusal in refusals):
        return Verdict(extension, extension.priority, refusals)
    if call is None:
        return Verdict(extension, priority_on(extension, machine), refusals)
    refusals = (*extension._call_refusals(call, machine), *refusals)
    priority = extension.priority if refusals else extension._priority_for(call, machine)
    return Verdict(extension, priority, refusals)


def priority_on(extension: _Extension, machine: Machine) -> float:
    """On a machine with an accelerator, what cannot use it goes behind all that can."""
    if extension.devices is None or not (kinds := machine.accelerator_types):
        return extension.priority
    usable = any(kind in extension.devices for kind in kinds)
    return extension.priority if usable else -1


def _overrides(extension: _Extension, *methods: str) -> bool:
    """The default probes only repeat `_machine_refusals`, and know no made-up machine."""
    bound = (getattr(getattr(extension, name), "__func__", None) for name in methods)
    return any(f is not getattr(_Extension, n) for f, n in zip(bound, methods, strict=True))
