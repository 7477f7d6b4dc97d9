"""The loaded kernel: for each call, the first extension that accepts it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernel_loader._dispatch import recording
from kernel_loader._dispatch.plans import Plans, make_plan
from kernel_loader._dispatch.routing import Route, Router
from kernel_loader._dispatch.settings import Settings
from kernel_loader._dispatch.tuning.evidence import UNTUNED, Tuning
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.contract import Checked, Contract
from kernel_loader.extensions.core.generated import MISS
from kernel_loader.extensions.core.torch_private import constant_result
from kernel_loader.extensions.core.undeclared import Undeclared

Function = Callable[..., Any]


class Prepared(NamedTuple):
    """A call that is checked and routed, but not yet made."""

    route: Route
    placed: tuple[Any, ...]  # the checked arguments
    options: dict[str, Any]
    planning: tuple[Contract, dict[str, Any], Checked] | None  # None if no plan may be kept

    def launch(self) -> Any:
        return self.route.launch(*self.placed, **self.options)

    def plan(self, declines: bool = False) -> Function | None:
        """The guard and the launch in one function, for later calls like this one."""
        return self.planning and make_plan(*self.planning, self.route, declines)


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
        return self._call_and_plan(args, kwargs)

    def prepare(self, /, *args: Any, **kwargs: Any) -> Prepared:
        """Check and route a call. For this library's callers that keep plans of their own."""
        (call, placed, options), checked = self._contract.checked(args, kwargs)
        route = self._router.route(call, checked and checked.values)
        if checked is None or not route.lasting or recording.active:
            return Prepared(route, placed, options, None)
        contract = cast(Contract, self._contract)
        return Prepared(route, placed, options, (contract, contract.named(args, kwargs), checked))

    def select(self, /, *args: Any, **kwargs: Any) -> str:
        """The name of the extension that serves this call."""
        return self.prepare(*args, **kwargs).route.name

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Who serves this call, then each other extension in rank order, with its reasons."""
        (call, args, options), checked = self._contract.checked(args, kwargs)
        lines = self._router.explain(call, args, options, checked and checked.values)
        shapes = [str(tuple(arg.shape)) for arg in args if isinstance(arg, Tensor)]
        return "\n".join([f"{self._contract.op}: {' '.join([*shapes, str(call)])}", *lines])

    def load_best(self) -> Any:
        """Load the first extension that suits this machine, and return its callable."""
        return self._router.load_best()

    def _call_and_plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            prepared = self.prepare(*args, **kwargs)
        except Exception as error:
            if self._contract.before_raising:
                self._contract.before_raising(error, args, kwargs)
            raise
        if plan := prepared.plan():
            first = args[0] if args else next(iter(kwargs.values()))
            self._plans.add((first.numel(), len(args), *kwargs), plan)
        return prepared.launch()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        return self  # it holds only caches

    def __repr__(self) -> str:
        return f"<kernel {self._contract.op}: {', '.join(self._router.candidates)}>"


_SERIAL = itertools.count()
_TOKENS: dict[tuple[object, ...], str] = {}
_TRACED: dict[str, Kernel] = {}


class _TracedRoutes:
    """Routes as attributes: torch.compile sees one that appears mid-trace, unlike a dict's key."""


@constant_result
def _traced_route(token: str, *call: Any) -> str:
    """torch.compile runs this for real and keeps the result, so a first load may happen here."""
    function = _TRACED[token]._router.route(Call(*call)).function
    name = f"route_{id(function)}"
    setattr(_TracedRoutes, name, staticmethod(function))
    return name
