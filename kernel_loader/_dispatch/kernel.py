"""The loaded kernel: for each call, the first extension that accepts it."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from kernel_loader._dispatch import recording
from kernel_loader._dispatch.plans import MISS, Plans, can_plan, make_plan
from kernel_loader._dispatch.routing import Route, Router
from kernel_loader._dispatch.settings import Settings
from kernel_loader._dispatch.tuning.evidence import UNTUNED, Tuning
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.contract import Bound, Checked, Contract
from kernel_loader.extensions.core.modes import is_unobserved
from kernel_loader.extensions.core.torch_private import constant_result
from kernel_loader.extensions.core.undeclared import Undeclared, require_tangents

Function = Callable[..., Any]


class Kernel:
    """What `KernelLoader.load` returns. Call it as the op's contract says."""

    def __init__(
        self,
        contract: Contract | Undeclared,
        extensions: Sequence[_Extension],
        settings: Settings,
        recipe: tuple[Function, tuple[Any, ...]],
        tuning: Tuning = UNTUNED,
    ) -> None:
        self._contract = contract
        self._bind = contract.bind
        self.__signature__ = contract.signature
        self._recipe = recipe  # how to load it again in another process
        self._plans = Plans()
        # Equal kernels share a token, so that torch.compile reuses one graph for all of them.
        identity = (contract.declaration or contract.op, *extensions, settings, tuning)
        self._token = _TOKENS.setdefault(identity, str(next(_SERIAL)))
        self._router = Router(self, contract, extensions, settings, tuning, self._token)
        _TRACED[self._token] = self
        _KERNELS[next(_SERIAL)] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            call, args, options = self._bind(*args, **kwargs)
            return getattr(_TracedRoutes, _traced_route(self._token, *call))(*args, **options)
        try:
            if kwargs:
                given = (*args, *kwargs.values())
                plans = self._plans[(given[0].numel(), len(args), *kwargs)]
            else:
                given = args
                plans = self._plans[args[0].numel(), len(args)]
        except Exception:  # no plan, or no plain tensor comes first
            plans = ()
        for plan in plans:
            result = plan(*given)
            if result is not MISS:
                return result
        return self._check_and_call(args, kwargs)

    def select(self, /, *args: Any, **kwargs: Any) -> str:
        """The name of the extension that serves this call."""
        return self._route(*args, **kwargs).name

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Who serves this call, then each other extension in rank order, with its reasons."""
        (call, args, options), checked = self._check(args, kwargs)
        lines = self._router.explain(call, args, options, checked and checked.values)
        shapes = [str(tuple(arg.shape)) for arg in args if isinstance(arg, Tensor)]
        return "\n".join([f"{self._contract.op}: {' '.join([*shapes, str(call)])}", *lines])

    def load_best(self) -> Any:
        """Load the first extension that suits this machine, and return its callable."""
        return self._router.load_best()

    def _route(self, /, *args: Any, **kwargs: Any) -> Route:
        (call, _, _), checked = self._check(args, kwargs)
        return self._router.route(call, checked and checked.values)

    @staticmethod
    def _record(route: Route) -> None:
        for calls in () if is_compiling() or route.sharded else tuple(recording.active):
            calls._add(route.name, route.passed_over)

    def _call_if(self, fits: Function, setting: Any, args: tuple[Any, ...]) -> Any:
        """See `_ops.call_if`. A plan that has passed `fits` is filed again, under its name."""
        try:
            plans = self._plans[args[0].numel(), fits, setting]
        except Exception:
            plans = ()
        for plan in plans:
            result = plan(*args)
            if result is not MISS:
                return result
        if not fits(setting, *args):
            return None
        for plan in (
            self._plans.get((args[0].numel(), len(args)), ()) if is_unobserved(args) else ()
        ):
            result = plan(*args)
            if result is not MISS:
                self._plans.add((args[0].numel(), fits, setting), plan)
                if recording.active:  # another thread has just begun to record
                    self._plans.clear()
                return result
        return self._check_and_call(args, {})

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Bound, Checked | None]:
        if not isinstance(self._contract, Contract):
            return self._bind(*args, **kwargs), None
        checked = self._contract.check(args, kwargs)
        return self._contract.bound(checked.call, checked.values), checked

    def _check_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            (call, placed, options), checked = self._check(args, kwargs)
            route = self._router.route(call, checked and checked.values)
        except Exception as error:
            if isinstance(self._contract, Contract) and self._contract.before_raising:
                self._contract.before_raising(error, args, kwargs)
            raise
        if recording.active:
            self._record(route)
        elif checked and route.lasting and can_plan((*args, *kwargs.values()), checked):
            self._plan(args, kwargs, checked, route)
        result = route.function(*placed, **options)
        if not checked and "forward_ad" in call.features:
            require_tangents(route.name, (args, kwargs), result)
        return result

    def _plan(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], checked: Checked, route: Route
    ) -> None:
        assert isinstance(self._contract, Contract)
        given = self._contract.named(args, kwargs)
        serving = route.function, route.launcher, route.plain_torch
        if plan := make_plan(self._contract, given, checked, *serving):
            self._plans.add((next(iter(given.values())).numel(), len(args), *kwargs), plan)
            if recording.active:  # another thread has just begun to record
                self._plans.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        return self  # it holds only caches

    def __repr__(self) -> str:
        return f"<kernel {self._contract.op}: {', '.join(self._router.candidates)}>"


_SERIAL = itertools.count()
_TOKENS: dict[tuple[object, ...], str] = {}
_TRACED: dict[str, Kernel] = {}
_KERNELS: weakref.WeakValueDictionary[int, Kernel] = weakref.WeakValueDictionary()


def _forget_plans() -> None:
    """Planned calls are not counted, which is why recording costs nothing while it is off."""
    for reference in _KERNELS.valuerefs():
        if (kernel := reference()) is not None:
            kernel._plans.clear()


recording.on_start.append(_forget_plans)


class _TracedRoutes:
    """Routes as attributes: torch.compile sees one that appears mid-trace, unlike a dict's key."""


@constant_result
def _traced_route(token: str, *call: Any) -> str:
    """torch.compile runs this for real and keeps the result, so a first load may happen here."""
    function = _TRACED[token]._router.route(Call(*call)).function
    name = f"route_{id(function)}"
    setattr(_TracedRoutes, name, staticmethod(function))
    return name
