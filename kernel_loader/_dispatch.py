"""The loaded kernel: for each call, the first extension that accepts it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_loader._candidate import Candidate
from kernel_loader._ranking import Verdict, by_measurement, rank
from kernel_loader._self_check import is_capturing
from kernel_loader._settings import Settings
from kernel_loader._tuning.evidence import UNTUNED, Evidence, Tuning
from kernel_loader._warn import warn_once
from kernel_loader.extensions.base_extension import _Extension
from kernel_loader.extensions.builtin_extension import ReferenceExtension
from kernel_loader.extensions.call import Call
from kernel_loader.extensions.contract import Contract
from kernel_loader.extensions.machine import this_machine
from kernel_loader.extensions.refusal import NoKernelError, RefusalError, reason_table
from kernel_loader.extensions.tracing import constant_result

Function = Callable[..., Any]


class Route(NamedTuple):
    name: str
    function: Function


class Kernel:
    """What `KernelLoader.load` returns. Call it as the op's contract says."""

    def __init__(
        self,
        contract: Contract,
        extensions: Sequence[_Extension],
        settings: Settings,
        recipe: tuple[Function, tuple[Any, ...]],
        tuning: Tuning = UNTUNED,
    ) -> None:
        self._contract = contract
        self._bind = contract.bind
        self._settings = settings
        self._tuning = tuning
        self._recipe = recipe  # how to load it again in another process
        self._candidates = {e.name: Candidate(e, contract, settings.self_check) for e in extensions}
        self._routes: dict[Call, Route] = {}
        # Equal kernels share a token, so that torch.compile reuses one graph for all of them.
        identity = (contract.op, *extensions, settings, tuning)
        self._token = _TOKENS.setdefault(identity, str(next(_SERIAL)))
        _TRACED[self._token] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, args, options = self._bind(*args, **kwargs)
        if is_dynamo_compiling():
            return getattr(_TracedRoutes, _traced_route(self._token, *call))(*args, **options)
        return (self._routes.get(call) or self._route(call))[1](*args, **options)

    def select(self, /, *args: Any, **kwargs: Any) -> str:
        """The name of the extension that serves this call."""
        call = self._bind(*args, **kwargs)[0]
        return (self._routes.get(call) or self._route(call)).name

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Each extension in rank order, with why it does or does not serve this call."""
        call, args, options = self._bind(*args, **kwargs)
        call = self._local(call)
        verdicts, route = self._search(call)
        evidence = self._evidence(call)
        lines: dict[str, list[object]] = {}
        for extension, priority, refusals in verdicts:
            lines[extension.name] = list(refusals)
            if not refusals:
                serves = route is not None and route.name == extension.name
                lines[extension.name].append("serves this call" if serves else "could serve")
                if priority < extension.priority:
                    lines[extension.name].append("ranks itself lower for this call")
                lines[extension.name].extend(extension._notes(call, *args, **options))
                lines[extension.name].extend(filter(None, [evidence.describe(extension.name)]))
        return "\n".join([f"{self._contract.op}: {_describe(call, args)}", *reason_table(lines)])

    def load_best(self) -> Any:
        """Load the first extension that suits this machine, and return its callable."""
        verdicts, route = self._search(None)
        self._announce(verdicts, route)
        if route is None:
            raise _no_kernel(f"no extension of {self._contract.op} can be loaded", verdicts)
        return route.function

    def _route(self, call: Call) -> Route:
        local = self._local(call)
        verdicts, route = self._search(local)
        self._announce(verdicts, route)
        if route is None:
            summary = f"no extension of {self._contract.op} accepts this call ({call})"
            raise _no_kernel(summary, verdicts)
        self._warn_if_reference(route.name, call, verdicts)
        if local != call and self._contract.run_sharded is not None:
            route = Route(route.name, functools.partial(self._contract.run_sharded, self))
        if not is_capturing(call):  # a capture puts the self-check off until a later call
            self._routes[call] = route
        return route

    def _local(self, call: Call) -> Call:
        """The call as each rank makes it, if the op knows how to split DTensors."""
        if self._contract.run_sharded is None:
            return call
        return call._replace(features=tuple(f for f in call.features if f != "dtensor"))

    def _search(self, call: Call | None) -> tuple[list[Verdict], Route | None]:
        """Load extensions in rank order until one serves. Failures join their verdicts."""
        extensions = (candidate.extension for candidate in self._candidates.values())
        verdicts = rank(extensions, self._settings, this_machine(), call)
        if call is not None and self._tuning is not UNTUNED:
            verdicts = by_measurement(verdicts, self._settings, self._evidence(call))
        for position, verdict in enumerate(verdicts):
            if verdict.refusals:
                continue
            candidate = self._candidates[verdict.extension.name]
            try:
                function = candidate.load() if call is None else candidate.function_for(call)
                return verdicts, Route(verdict.extension.name, function)
            except RefusalError as error:
                verdicts[position] = verdict._replace(refusals=(error.refusal,))
        return verdicts, None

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
        if cost and not asked and isinstance(self._candidates[name].extension, ReferenceExtension):
            summary = f"{name} serves this call ({call}), and {cost}. The others:"
            warn_once((self._token, name), "\n".join([summary, *reason_table(others)]))

    def __getattr__(self, name: str) -> Any:
        if name == "__signature__":  # on instances only: the class keeps its own
            return self._contract.signature
        raise AttributeError(f"a loaded kernel has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        return self  # it holds only caches

    def __repr__(self) -> str:
        return f"<kernel {self._contract.op}: {', '.join(self._candidates)}>"


_SERIAL = itertools.count()
_TOKENS: dict[tuple[object, ...], str] = {}
_TRACED: dict[str, Kernel] = {}


class _TracedRoutes:
    """Routes as attributes: torch.compile sees one that appears mid-trace, unlike a dict's key."""


@constant_result
def _traced_route(token: str, *call: Any) -> str:
    """torch.compile runs this for real and keeps the result, so a first load may happen here."""
    kernel, described = _TRACED[token], Call(*call)
    function = (kernel._routes.get(described) or kernel._route(described)).function
    name = f"route_{id(function)}"
    setattr(_TracedRoutes, name, staticmethod(function))
    return name


def _no_kernel(summary: str, verdicts: list[Verdict]) -> NoKernelError:
    return NoKernelError(summary, {v.extension.name: v.refusals for v in verdicts})


def _describe(call: Call, args: tuple[Any, ...]) -> str:
    shapes = [str(tuple(arg.shape)) for arg in args if isinstance(arg, Tensor)]
    return " ".join([*shapes, str(call)])
