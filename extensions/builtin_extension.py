"""Base classes of the extensions that ship with the library."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernel_loader.extensions.base_extension import _Extension
from kernel_loader.extensions.machine import this_machine
from kernel_loader.extensions.refusal import NoKernelError

Function = Callable[..., Any]


class BuiltinExtension(_Extension):
    """Named `<op>_<backend>`, and implemented by the function `<op>` in `<op>/<module>.py`.

    That function takes arguments that the op's contract has already checked.
    """

    op: str
    _module: str = ""  # the backend part of the name, unless set
    _self_checked = False  # True for code that runs on hardware which our tests may not have seen

    def load(self) -> Function:
        """The implementation behind the op's checks, for callers who bypass the loader."""
        from kernel_loader.extensions.contract import contract_of

        implementation, contract = self._implementation(), contract_of(self.op)

        def checked(*args: Any, **kwargs: Any) -> Any:
            call, args, options = contract.bind(*args, **kwargs)
            if refusals := list(self._call_refusals(call, this_machine())):
                raise NoKernelError(f"{self.name} refuses this call", {self.name: refusals})
            return implementation(*args, **options)

        return checked

    def _implementation(self) -> Function:
        function: Function = getattr(self._import(), self.op)
        return function

    def _import(self) -> ModuleType:
        module = self._module or self.name.removeprefix(f"{self.op}_")
        return importlib.import_module(f"kernel_loader.extensions.{self.op}.{module}")


class ReferenceExtension(BuiltinExtension):
    """Plain torch: any device, any dtype, every option. Always last."""

    priority = 0
    _module = "reference"
