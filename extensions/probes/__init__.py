"""The limits of the CPU, which `kernel-loader bench` measures kernels against.

Built like a kernel, but not an op: this folder has no `backends` module.
"""

from types import ModuleType

from kernel_loader.extensions.cpu_extension import CpuExtension


class Probes(CpuExtension):
    name = "probes_cpu"
    op = "probes"

    def load_module(self) -> ModuleType:
        """The `cpu` module, with its library attached."""
        library, module = self.build_jit(), self._import()
        module.LIBRARY.attach(library)
        return module
