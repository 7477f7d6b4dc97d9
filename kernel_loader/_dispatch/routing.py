"""Choosing the extension for each kind of call, and telling the user about it."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from kernel_loader._dispatch import recording
from kernel_loader._dispatch.candidate import Candidate
from kernel_loader._dispatch.ranking import Verdict, by_measurement, rank
from kernel_loader._dispatch.self_check import is_capturing
from kernel_loader._dispatch.settings import Settings
from kernel_loader._dispatch.tuning.evidence import UNTUNED, Evidence, Tuning
from kernel_loader._dispatch.warn import warn_once
from kernel_loader.extensions.core.bases.builtin import BuiltinExtension, ReferenceExtension
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.bases.triton_kernels import TritonKernels
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.contract import Contract
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.refusal import NoKernelError, RefusalError, reason_table
from kernel_loader.extensions.core.torch_private import without_jit_tracing
from kernel_loader.extensions.core.undeclared import Undeclared, keeping_tangents
from kernel_loader.extensions.runtime.launcher import Launcher

Function = Callable[..., Any]

_LOGGER = logging.getLogger("kernel_loader")


class Route(NamedTuple):
    name: str
    function: Function  # takes the checked arguments
    launcher: Launcher | None = None
    plain_torch: bool = False
    passed_over: Mapping[str, str] = {}  # why each higher backend for this device refused
    sharded: bool = False
    lasting: bool = True

    def launch(self, /, *placed: Any, **options: Any) -> Any:
        if recording.active:
            self.tally()
        return self.function(*placed, **options)

    def tally(self) -> None:
        """Tell `record_calls` of one call."""
        for calls in () if is_compiling() or self.sharded else tuple(recording.active):
            calls._add(self.name, self.passed_over)


class Router:
    def __init__(
        self,
        kernel: Function,
        contract: Contract | Undeclared,
        extensions: Sequence[_Extension],
        settings: Settings,
        tuning: Tuning,
        token: str,
    ) -> None:
        self.candidates = {e.name: Candidate(e, contract, settings.self_check) for e in extensions}
        self._kernel, self._contract, self._token = kernel, contract, token
        self._settings, self._tuning = settings, tuning
        self._routes: dict[Call, Route] = {}

    def route(self, call: Call, arguments: Mapping[str, Any] | None = None) -> Route:
        """The first-use check falls back on `arguments` if the op has no sample like them."""
        return self._routes.get(call) or self._decide(call, arguments)

    def load_best(self) -> Any:
        verdicts, route = self._search(None)
        self._announce(verdicts, route)
        if route is None:
            raise _no_kernel(f"no extension of {self._contract.op} can be loaded", verdicts)
        return route.function

    def leaves_to_torch(self, call: Call, compiled: bool) -> bool:
        """Whether the reference is sure to serve all calls of this device, dtype and size.

        It loads nothing. torch.compile fuses small ops itself, so under it our Triton kernels
        count only if preferred.
        """
        every = (candidate.extension for candidate in self.candidates.values())
        extensions = [e for e in every if e.devices is None or call.device in e.devices]
        # Timings, and other packages' extensions, may choose by more than this call says.
        op, measurements = self._contract.op, self._tuning.measurements
        if any(m.op == op and m.device.startswith(call.device) for m in measurements):
            return False
        if not all(isinstance(extension, BuiltinExtension) for extension in extensions):
            return False
        if compiled:
            prefers = self._settings.prefers
            extensions = [
                e for e in extensions if not isinstance(e, TritonKernels) or prefers(e.name)
            ]
        able = (v.extension for v in self._ranked(extensions, call) if not v.refusals)
        return isinstance(next(able, None), ReferenceExtension)

    def explain(
        self,
        call: Call,
        args: Sequence[Any],
        options: Mapping[str, Any],
        arguments: Mapping[str, Any] | None,
    ) -> list[str]:
        call, verdicts, route = self._settle(self._local(call), arguments)
        evidence, serving = self._evidence(call), route and route.name
        lines: dict[str, list[object]] = {serving: []} if serving else {}
        absent = [v.extension.name for v in verdicts if v.lacks_hardware]
        for extension, priority, refusals in verdicts:
            if extension.name in absent:
                continue
            notes = lines[extension.name] = list[object](refusals)
            if not refusals:
                notes.append("serves this call" if extension.name == serving else "could serve")
                if priority < extension.priority:
                    notes.append("ranks itself lower for this call")
                notes.extend(extension._notes(call, *args, **options))
                notes.extend(filter(None, [evidence.describe(extension.name)]))
        return reason_table(lines) + [f"  no hardware here for {', '.join(absent)}"] * bool(absent)

    def _decide(self, call: Call, arguments: Mapping[str, Any] | None) -> Route:
        local = self._local(call)
        _, verdicts, route = self._settle(local, arguments)
        self._announce(verdicts, route)
        if route is None:
            summary = f"no extension of {self._contract.op} accepts this call ({call})"
            raise _no_kernel(summary, verdicts)
        self._warn_if_reference(route.name, call, verdicts)
        # A capture puts the self-check off until a later call.
        route = route._replace(
            passed_over=_passed_over(route.name, call, verdicts), lasting=not is_capturing(call)
        )
        if "forward_ad" in call.features and isinstance(self._contract, Undeclared):
            route = route._replace(function=keeping_tangents(route.name, route.function))
        if local != call and self._contract.run_sharded is not None:
            function = functools.partial(self._contract.run_sharded, self._kernel)
            route = Route(route.name, function, sharded=True, lasting=route.lasting)
        if route.lasting:
            self._routes[call] = route
            others = "".join(f"; not {name}: {why}" for name, why in route.passed_over.items())
            size = f", size {call.size}" if call.size else ""
            _LOGGER.info("%s serves %s (%s%s)%s", route.name, self._contract.op, call, size, others)
        return route

    def _local(self, call: Call) -> Call:
        """The call as each rank makes it, if the op knows how to split DTensors."""
        if self._contract.run_sharded is None:
            return call
        return call._replace(features=tuple(f for f in call.features if f != "dtensor"))

    def _settle(
        self, call: Call, arguments: Mapping[str, Any] | None
    ) -> tuple[Call, list[Verdict], Route | None]:
        """Search for the call, and failing that for its looser form, if it has one."""
        verdicts, route = self._search(call, arguments)
        looser = Call(*call.fallback) if call.fallback else call._replace(watcher=None)
        if route is None and looser != call._replace(fallback=None):
            others, route = self._search(looser, arguments)
            if route is not None or not call.fallback:  # a watcher is never the real obstacle
                return looser, others, route
        return call, verdicts, route

    def _search(
        self, call: Call | None, arguments: Mapping[str, Any] | None = None
    ) -> tuple[list[Verdict], Route | None]:
        """Load extensions in rank order until one serves. Failures join their verdicts."""
        with without_jit_tracing():
            extensions = (candidate.extension for candidate in self.candidates.values())
            verdicts = self._ranked(extensions, call)
            for position, verdict in enumerate(verdicts):
                if verdict.refusals:
                    continue
                extension = verdict.extension
                candidate = self.candidates[extension.name]
                try:
                    function = candidate.function_for(call, arguments) if call else candidate.load()
                except RefusalError as error:
                    verdicts[position] = verdict._replace(refusals=(error.refusal,))
                    continue
                is_reference = isinstance(extension, ReferenceExtension)
                return verdicts, Route(extension.name, function, candidate.launcher, is_reference)
        return verdicts, None

    def _ranked(self, extensions: Iterable[_Extension], call: Call | None) -> list[Verdict]:
        verdicts = rank(extensions, self._settings, this_machine(), call)
        if call is None or self._tuning is UNTUNED:
            return verdicts
        return by_measurement(verdicts, self._settings, self._evidence(call))

    def _evidence(self, call: Call) -> Evidence:
        return self._tuning.evidence(self._contract.op, call, this_machine())

    def _announce(self, verdicts: list[Verdict], route: Route | None) -> None:
        """Tell of each broken extension that would have served. With no route, the error does."""
        for verdict in verdicts if route else ():
            name = verdict.extension.name
            if route is None or name == route.name:
                return
            if verdict.broken:
                if self._settings.strict:
                    raise _no_kernel(f"{name} is broken, and strict is set", [verdict])
                cause = "; ".join(map(str, verdict.refusals))
                kind = verdict.refusals[0].reason.partition(":")[0]
                message = f"{name} is broken, so {route.name} serves instead: {cause}"
                warn_once((verdict.extension, kind), message)

    def _warn_if_reference(self, name: str, call: Call, verdicts: list[Verdict]) -> None:
        cost = self._contract.reference_cost
        others = {v.extension.name: v.refusals for v in verdicts if v.refusals}
        asked = self._settings.prefers(name) or call.device == "meta" or not others
        if cost and not asked and isinstance(self.candidates[name].extension, ReferenceExtension):
            summary = f"{name} serves this call ({call}), and {cost}. The others:"
            warn_once((self._token, name), "\n".join([summary, *reason_table(others)]))


def _passed_over(serving: str, call: Call, verdicts: list[Verdict]) -> dict[str, str]:
    reasons = {}
    for verdict in verdicts:
        extension = verdict.extension
        if extension.name == serving:
            break
        if call.device in (extension.devices or (call.device,)) and not verdict.lacks_hardware:
            reasons[extension.name] = "; ".join(map(str, verdict.refusals))
    return reasons


def _no_kernel(summary: str, verdicts: list[Verdict]) -> NoKernelError:
    return NoKernelError(summary, {v.extension.name: v.refusals for v in verdicts})
