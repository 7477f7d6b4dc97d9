"""The base class of our own GPU kernels, which are written in Triton."""

from collections.abc import Collection, Iterator
from typing import Any

from kernel_loader.extensions.core.bases.builtin import BuiltinExtension
from kernel_loader.extensions.core.bases.triton import launcher_refusals
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.refusal import Refusal, RefusalError
from kernel_loader.extensions.core.requirements import AMD_ARCHS, Gpu, Package, release
from kernel_loader.op_builder.environment import read_switch

_OLDEST_TRITON = "3.4"
_TRITON = Package("triton", at_least=_OLDEST_TRITON, module="triton")
_BELOW_THE_REFERENCE = -1


def is_interpreted() -> bool:
    return read_switch("TRITON_INTERPRET", False)


class TritonKernels(BuiltinExtension):
    """Its launches are the object `<op>` of `<family>/triton`, or else that module's functions."""

    priority = 30
    dtypes: Collection[str] | None = ("float32", "bfloat16", "float16")
    _interpreted_dtypes: Collection[str] = ("float32",)  # its bfloat16 is wrong
    _self_checked = True
    _requires = (_TRITON, Gpu(at_least=(8, 0), amd=AMD_ARCHS))

    @property
    def devices(self) -> Collection[str]:  # type: ignore[override]
        return ("cuda", "cpu") if is_interpreted() else ("cuda",)

    def _torch_has_a_kernel(self, call: Call) -> bool:
        """Whether the reference is one fused kernel for this call, which we have not beaten."""
        return False

    def _unmet(self, machine: Machine, call: Call | None) -> Iterator[Refusal]:
        if not is_interpreted():
            yield from super()._unmet(machine, call)
        elif refusal := _TRITON.unmet(machine, call):
            yield refusal

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        yield from super()._machine_refusals(machine)
        if not read_switch("KERNEL_LOADER_JIT", True):
            yield Refusal("it compiles at run time, which KERNEL_LOADER_JIT=0 forbids")
        yield from launcher_refusals(machine)

    def _call_refusals(self, call: Call, machine: Machine) -> Iterator[Refusal]:
        yield from super()._call_refusals(call, machine)
        if call.device == "cpu" and is_interpreted() and call.dtype not in self._interpreted_dtypes:
            yield Refusal(f"dtype is {call.dtype}, and Triton's interpreter needs float32")

    def _priority_for(self, call: Call, machine: Machine) -> float:
        outranked = call.device == "cpu" or self._torch_has_a_kernel(call)
        return _BELOW_THE_REFERENCE if outranked else self.priority

    def _implementation(self) -> Any:
        import triton

        # torch's own builds of Triton have other distribution names, so only now is this known.
        if release(triton.__version__) < release(_OLDEST_TRITON):
            reason = f"triton {triton.__version__} is too old, needs {_OLDEST_TRITON} or newer"
            raise RefusalError(Refusal(reason, "upgrade torch, which brings its own Triton"))
        module = self._import()
        return getattr(module, self.op, module)
