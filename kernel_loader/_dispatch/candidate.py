"""One extension behind a kernel: loaded when first needed, then fitted to each kind of call."""

import inspect
import os
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

from kernel_loader._dispatch.self_check import self_check
from kernel_loader.extensions.core.autocast import without_autocast
from kernel_loader.extensions.core.bases.builtin import BuiltinExtension, ReferenceExtension
from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.contract import Contract
from kernel_loader.extensions.core.refusal import Refusal, RefusalError, refusal_from
from kernel_loader.extensions.core.undeclared import Undeclared
from kernel_loader.extensions.runtime.launcher import Launcher, has_launches
from kernel_loader.op_builder.environment import SettingError

Function = Callable[..., Any]


class Candidate:
    def __init__(
        self, extension: _Extension, contract: Contract | Undeclared, check_first_use: bool
    ) -> None:
        self.extension = extension
        self._contract = contract
        self._ours = isinstance(extension, BuiltinExtension) and extension._is_ours()
        trusted = self._ours and not getattr(extension, "_self_checked", True)
        self._check_first_use = check_first_use and not trusted
        self._trusted_on = getattr(extension, "_trusted_on", ()) if self._ours else ()
        self._loaded: Any = None
        self.launcher: Launcher | None = None  # if it supplies launches, not a callable
        self.failure: Refusal | None = None
        self._locks: dict[int, threading.RLock] = {}  # by process: a fork may copy a held lock

    def load(self) -> Any:
        """The extension's callable. Raises RefusalError, the same one on every attempt."""
        with self._lock():
            if self._loaded is None and self.failure is None:
                try:
                    self._loaded = self._load()
                except SettingError:
                    raise
                except Exception as error:
                    self.failure = refusal_from(error, "loading")
        if self.failure is not None:
            raise RefusalError(self.failure)
        return self._loaded

    def function_for(self, call: Call, arguments: Mapping[str, Any] | None = None) -> Function:
        """What to call with the bound arguments. Raises RefusalError if it cannot serve."""
        function: Function = self.load()
        if not callable(function):
            kind = type(function).__name__
            raise RefusalError(Refusal(f"load() returned a {kind}, not a callable", broken=True))
        fitted, contract = self._fit(call), self._contract
        checked = self._check_first_use and call.device not in self._trusted_on
        if checked and isinstance(contract, Contract):
            named = call.options if self._ours or self.launcher else _named_by(function, call)
            with self._lock():
                self_check(self.extension, contract, self._fit, call, named, arguments)
        return fitted

    def _fit(self, call: Call) -> Function:
        function: Function = self._loaded
        if self.launcher:
            if refusal := next(self.launcher.refusals(call), None):
                raise RefusalError(refusal)
            return function
        if call.autocast and isinstance(self.extension, ReferenceExtension):
            return _outside_autocast(function, call.device)
        return function if self._ours else _fitted(function, self._contract, call)

    def _load(self) -> Any:
        if self._ours and isinstance(self.extension, BuiltinExtension):
            loaded = self.extension._implementation()  # the kernel checks the arguments already
        else:
            loaded = self.extension.load()
        if loaded is None:
            raise RefusalError(Refusal("load() returned None", broken=True))
        if isinstance(self._contract, Contract) and has_launches(loaded):
            self.launcher = Launcher(self._contract, self.extension, loaded)
            return self.launcher.function
        return loaded

    def _lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())


def _outside_autocast(function: Function, device: str) -> Function:
    """The op has cast the arguments, and every backend must then compute in the same dtypes."""

    def run(*args: Any, **options: Any) -> Any:
        with without_autocast(device):
            return function(*args, **options)

    return run


def _named_by(function: Function, call: Call) -> Collection[str]:
    """The options that it names, and so does not merely let vanish into **kwargs."""
    try:
        return inspect.signature(function).parameters.keys()
    except (TypeError, ValueError):
        return call.options


def _fitted(function: Function, contract: Contract | Undeclared, call: Call) -> Function:
    """Give an outside callable only options that it takes, under the names that it uses."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # compiled functions may have no signature
        return function
    named = {n: p for n, p in parameters.items() if p.kind is not p.POSITIONAL_ONLY}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    renamed = {
        option: alias
        for option, alias in contract.aliases.items()
        if option in call.options and option not in named and alias in named
    }
    given = [renamed.get(option, option) for option in call.options]
    if not takes_any and (missing := [option for option in given if option not in named]):
        raise RefusalError(Refusal(f"its callable does not take {', '.join(missing)}"))
    defaults = {
        name: ours.default
        for name, ours in contract.signature.parameters.items()
        if ours.default is not ours.empty
        and name not in given
        and name in named
        and named[name].default is ours.empty
    }
    if not renamed and not defaults:
        return function

    def fitted(*args: Any, **options: Any) -> Any:
        return function(*args, **defaults, **{renamed.get(k, k): v for k, v in options.items()})

    return fitted
