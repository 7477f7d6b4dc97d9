"""Base classes of the extensions that ship with the library."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.core.refusal import NoKernelError

Function = Callable[..., Any]


class BuiltinExtension(_Extension):
    """Implemented by the function `<op>` in a module of the op's family.

    That function takes arguments that the op has already checked.
    """

    op: str
    _module: str = ""  # within the family's package; the backend part of the name, unless set
    _self_checked = False  # True for code that runs on hardware which our tests may not have seen
    _checks_its_inputs = True

    def load(self) -> Function:
        """The implementation behind the op's checks, for callers who bypass the loader."""
        from kernel_loader.extensions.runtime.launcher import Launcher, has_launches

        assert self._declaration
        implementation, contract = self._implementation(), self._declaration._contract()
        if has_launches(implementation):
            implementation = Launcher(contract, self, implementation).function

        def checked(*args: Any, **kwargs: Any) -> Any:
            call, args, options = contract.bind(*args, **kwargs)
            if refusals := list(self._call_refusals(call._replace(watcher=None), this_machine())):
                raise NoKernelError(f"{self.name} refuses this call", {self.name: refusals})
            return implementation(*args, **options)

        return checked

    def _is_ours(self) -> bool:
        """A subclass that overrides `load` is outside code, whatever it inherits from."""
        return type(self).load is BuiltinExtension.load

    def _implementation(self) -> Any:
        """What another package's `load` would return: a callable, or launches."""
        return getattr(self._import(), self.op)

    def _import(self) -> ModuleType:
        return importlib.import_module(self._module_name())

    def _module_name(self) -> str:
        module = self._module or self.name.removeprefix(f"{self.op}_")
        return f"{self._family()}.{module}"

    def _family(self) -> str:
        assert self._declaration and self._declaration._contract_module
        return self._declaration._contract_module.rpartition(".")[0]


class ReferenceExtension(BuiltinExtension):
    """The op's own formula: any device, any dtype, every option. Always last."""

    priority = 0
    _plain_torch = True

    def _implementation(self) -> Any:
        assert self._declaration
        return self._declaration._contract().reference
