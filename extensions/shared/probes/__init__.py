"""The limits of the CPU, which `kernel-loader bench` measures kernels against."""

import os
from collections.abc import Sequence

from kernel_loader.extensions.core.bases.cpp import StrPath
from kernel_loader.extensions.shared.cpu import CpuExtension


class Probes(CpuExtension):
    """Built like a kernel, but of no op."""

    name = "probes_cpu"
    op = "probes"
    _wrapper = "Probing"
    _multiplies = "bfloat16"

    def sources_files(self) -> Sequence[StrPath]:
        return [os.path.join(os.path.dirname(os.path.realpath(__file__)), "probes.cpp")]

    def _family(self) -> str:
        return __name__
