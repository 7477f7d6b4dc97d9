"""`Op`: all that is true of an op, whichever backend serves it.

It needs the standard library alone, so that a setup.py can list the backends.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from kernel_loader.extensions.core.bases.builtin import ReferenceExtension
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.call import Facts, Growth

if TYPE_CHECKING:
    from kernel_loader.extensions.core.call import Call
    from kernel_loader.extensions.core.checking.case import Benchmark, Case, Samples
    from kernel_loader.extensions.core.contract import Contract

Function = Callable[..., Any]
Part = TypeVar("Part", bound=Function)

_AUTOCAST_RULES = ("promote", "lower", "float32", None)


class Outputs(NamedTuple):
    allocate: Function
    results: tuple[str, ...]
    internal: tuple[str, ...]
    writes: tuple[str, ...]


class Op:
    """Declares an op. Its parts are given by the decorators below.

    But for the reference, each part takes, by name, only the arguments that it needs.

    `backends` are `_Extension` classes; one named `<name>_reference` is added to them.
    `contract` and `samples` name modules that hold the decorated parts and the call of `samples`,
    to be imported when needed. `autocast` is "promote" (to the widest input), "lower", "float32"
    or None. With `dtype_of`, a backend's `dtypes` bind that argument alone. An op that is not
    `differentiable` runs outside autograd. `aliases` gives a parameter's second name, which the
    signature also has. `reference_cost` is a warning for calls that only the reference can serve.
    """

    Facts = Facts
    Growth = Growth

    def __init__(
        self,
        name: str,
        backends: Iterable[type[_Extension]] = (),
        *,
        contract: str | None = None,
        samples: str | None = None,
        autocast: str | None = "promote",
        dtype_of: str | None = None,
        differentiable: bool = True,
        aliases: Mapping[str, str] | None = None,
        reference_cost: str | None = None,
    ) -> None:
        if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
            raise ValueError(f"name is {name!r}; it must be an identifier, such as 'my_op'")
        if autocast not in _AUTOCAST_RULES:
            raise ValueError(f"autocast is {autocast!r}; it must be one of {_AUTOCAST_RULES}")
        backends = tuple(backends)
        for backend in backends:
            if not (isinstance(backend, type) and issubclass(backend, _Extension)):
                raise TypeError(f"backends must be subclasses of _Extension, not {backend!r}")
        self.name = name
        self._contract_module, self._samples_module = contract, samples
        self._autocast_rule, self._dtype_of = autocast, dtype_of
        self._differentiable = differentiable
        self._aliases, self._reference_cost = dict(aliases or {}), reference_cost
        self._parts: dict[str, Function] = {}
        self._outputs: dict[str, Outputs] = {}
        self._saved_only_for: Mapping[str, Sequence[str]] = {}
        self._on_sharded_error: Function | None = None
        self._given_samples: dict[str, Any] = {}
        reference = type(f"{name}_reference", (ReferenceExtension,), {"name": f"{name}_reference"})
        self._extensions: tuple[type[_Extension], ...] = (*backends, reference)
        for extension in self._extensions:
            extension.op, extension._declaration = name, self

    def reference(self, formula: Part) -> Part:
        """The op in plain torch. Its signature is the op's, and its annotations are checked.

        It checks `Tensor`, `list[Tensor]`, `float`, `int`, `bool`, `str` and `Literal`, each also
        with `| None`. `Annotated[float, convert]` uses the result of `convert(name, value)`
        instead. All tensors must be dense and on one device.
        """
        return self._keep("reference", formula)

    def check(self, check: Part) -> Part:
        """Raises for bad arguments, and may return `Op.Facts`. It runs once for each layout.

        So it must not read a tensor's values: a kernel checks its indices itself. It answers for
        the shapes, and for the dtypes that a backend's `dtypes` do not cover.
        """
        return self._keep("check", check)

    def autocast(self, choose: Part) -> Part:
        """In place of a named rule: given `autocast_dtype`, the dtype of each argument to cast."""
        return self._keep("autocast", choose)

    def outputs(
        self,
        *results: str,
        internal: Sequence[str] = (),
        writes: Sequence[str] = (),
        of: str = "forward",
    ) -> Callable[[Part], Part]:
        """Names the outputs of a launch, for a function that allocates them in that order.

        `internal` outputs are for the gradient alone. `writes` are inputs changed in place,
        which autocast then leaves alone.

        The function also gives tracers the shapes, and may return None for an output that a call
        does not need. Outputs are contiguous. A launch either names them and fills them in, or
        names none and returns them. A forward launch must take every argument of the op.

        A launch that writes has no gradient. If autocast would cast what it writes, nothing in that
        call is cast. A written tensor whose elements may share memory is a `ValueError`, and so is
        one that `Facts.views` copies. A backend's `dtypes` must list its dtype, even an integer
        one, unless the op has `dtype_of`.

        A backward launch may take the forward's inputs and outputs, `grad_<output>` and
        `wants_<input>`, and fills each `grad_<input>`. All inputs are saved for it. With
        `of="backward"`, its inputs are only this function's annotated parameters, where `**others`
        stands for all the forward's. The reference gives second derivatives if the op has no
        `steps` and all its inputs are saved.
        """
        if not all(isinstance(name, str) for name in results):
            raise TypeError('outputs takes the names of the outputs, as in @op.outputs("out")')
        if of not in ("forward", "backward"):
            raise ValueError(f"of is {of!r}; it must be 'forward' or 'backward'")

        def keep(allocate: Part) -> Part:
            vars(self).pop("_made_contract", None)
            self._outputs[of] = Outputs(allocate, results, tuple(internal), tuple(writes))
            return allocate

        return keep

    def steps(self, steps: Part) -> Part:
        """How a call becomes launches of `kernels.forward`, if not one with its own arguments.

        The launch's inputs are then the annotated parameters of the allocating function, and one
        that it writes must have the argument's name. `kernels.forward` takes all of them, and
        returns the tuple of outputs.
        """
        return self._keep("steps", steps)

    def gradient(
        self,
        gradient: Function | None = None,
        *,
        saved_only_for: Mapping[str, Sequence[str]] | None = None,
    ) -> Function:
        """Returns the forward launch's gradients, by input, using `kernels`.

        What it names is saved for it; with `saved_only_for`, only if one of those wants a gradient.

        It may name whatever a backward launch may, and call `kernels.forward` or
        `kernels.backward`. `saved_only_for={"x": ["weight"]}` saves `x` only for the gradient of
        `weight`.
        """
        self._saved_only_for = dict(saved_only_for or {})
        keep = functools.partial(self._keep, "gradient")
        return keep if gradient is None else keep(gradient)

    def sharded(self, run: Function | None = None, *, on_error: Function | None = None) -> Function:
        """Serves a call on DTensors, given the loaded kernel and the checked arguments.

        `on_error(error, args, kwargs)` learns of a call that cannot start, which ranks may await.
        """
        self._on_sharded_error = on_error
        keep = functools.partial(self._keep, "sharded")
        return keep if run is None else keep(run)

    def samples(
        self,
        cases: Iterable[Case],
        *,
        formula: Function | None = None,
        probe: Callable[[Call], Case | tuple[Case, ...]] | None = None,
        benchmarks: Iterable[Benchmark] | None = None,
        random: Mapping[str, Any] | None = None,
    ) -> None:
        """The calls on which backends are checked and timed.

        `formula` is the truth, if there is one that shares no code with the reference. `benchmarks`
        are rows of `Benchmark`, and by default each case is one. `probe` turns the description of a
        call into a tiny case, or a tuple of them, with its `features` and `options`. `random` has a
        value for each option that makes the result random.
        """
        self._given_samples = dict(cases=tuple(cases), formula=formula, probe=probe, random=random)
        self._given_samples["benchmarks"] = None if benchmarks is None else tuple(benchmarks)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def _keep(self, part: str, function: Part) -> Part:
        if not callable(function):
            raise TypeError(f"the {part} of {self.name} must be a function, not {function!r}")
        self._parts[part] = function
        vars(self).pop("_made_contract", None)  # a later load sees the new part
        return function

    def _contract(self) -> Contract:
        """Racing threads may each make one, but all get the same."""
        if "_made_contract" not in vars(self):
            from kernel_loader.extensions.core.contract import Contract

            if self._contract_module:
                importlib.import_module(self._contract_module)
            vars(self).setdefault("_made_contract", Contract(self))
        made: Contract = vars(self)["_made_contract"]
        return made

    def _samples(self) -> Samples:
        from kernel_loader.extensions.core.checking.case import complete_samples

        if self._samples_module:
            importlib.import_module(self._samples_module)
        return complete_samples(self._contract().reference, **self._given_samples)


def family(package: str, **settings: Any) -> dict[str, Any]:
    """Keywords for the ops of a built-in family. Autocast leaves them alone, unless they ask."""
    modules = {"contract": f"{package}.contract", "samples": f"{package}.samples"}
    return modules | {"autocast": None} | settings
