"""The base class of extensions that are compiled with nvcc."""

import os
import sys
from collections.abc import Iterator, Sequence

from kernel_loader.extensions.core.bases.cpp import _CppExtension
from kernel_loader.extensions.core.bases.hardware_check import judges_hardware_itself
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.refusal import Refusal
from kernel_loader.op_builder import cuda
from kernel_loader.op_builder.spec import BuildSpec
from kernel_loader.op_builder.target import WHEEL_TARGET
from kernel_loader.op_builder.toolchain import cuda_home


class _CudaExtension(_CppExtension):
    """nvcc compiles the `.cu` sources with `nvcc_flags`; the C++ compiler does the others.

    The CUDA runtime is linked statically, so a built library needs no toolkit. `-arch` or
    `-gencode` among the flags overrides `TORCH_CUDA_ARCH_LIST`. The toolkit's major version must be
    no later than the driver's, and must be torch's if the sources include torch.
    """

    _needs_nvcc = True

    def nvcc_flags(self) -> Sequence[str]:
        """What ColossalAI's extensions add to their own flags; unused unless overridden."""
        return ["-DCOLOSSAL_WITH_CUDA"]

    def get_cuda_home_include(self) -> str:
        """For ColossalAI's extensions: the toolkit's headers are found without it."""
        return os.path.join(cuda_home(), "include")

    def _plain_spec(self) -> BuildSpec:
        spec, gpus = super()._plain_spec(), cuda.visible_gpus()
        has_own_flags = getattr(self.nvcc_flags, "__func__", None) is not _CudaExtension.nvcc_flags
        flags = self._listed("nvcc_flags") if has_own_flags else ()
        torch = sys.modules.get("torch")  # looking for GPUs imported it, if it is there
        target = cuda.choose_architectures(flags, gpus)
        # Left in, the toolkit would enter the key, and a machine without one would find nothing.
        toolkit = self.get_cuda_home_include()
        return spec._replace(
            include_dirs=tuple(folder for folder in spec.include_dirs if folder != toolkit),
            nvcc_flags=flags,
            abi=(str(gpus),) if "native" in " ".join(flags) else (),
            cuda=target._replace(torch_release=torch.version.cuda if torch else None),
        )

    def _hardware_refusals(self, machine: Machine) -> Iterator[Refusal]:
        if cuda.forced():
            return
        if not machine.device_count("cuda"):
            fix = "to build it anyway, set FORCE_CUDA=1"
            yield Refusal("no CUDA device is visible", fix, no_hardware=True)
        elif getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None):
            yield Refusal("torch is built for ROCm, needs CUDA")

    def _call_refusals(self, call: Call, machine: Machine) -> Iterator[Refusal]:
        # One with its own hardware check may be host code that merely links CUDA.
        undeclared = self.devices is None and not judges_hardware_itself(self)
        if undeclared and call.device != "cuda" and call.dtype != "none":
            yield Refusal(f"device is {call.device}, needs cuda")
        else:
            yield from super()._call_refusals(call, machine)

    def _aot_obstacle(self) -> str | None:
        if WHEEL_TARGET.get():
            return "BUILD_FOR builds no CUDA code"
        if judges_hardware_itself(self):
            return super()._aot_obstacle()
        # An isolated build has no torch to ask, but the driver's device file shows a GPU too.
        if cuda.forced() or cuda.visible_gpus() or os.path.exists("/dev/nvidiactl"):
            return None
        return "no GPU is in sight; FORCE_CUDA=1 builds it anyway"
