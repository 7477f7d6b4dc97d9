"""The native side of replay: it walks a list of kernels, and has the small steps between them."""

import os
from collections.abc import Sequence

from kernel_loader.extensions.core.bases.cpp import StrPath
from kernel_loader.extensions.shared.cpu import CpuExtension


class Runner(CpuExtension):
    """Built like a kernel, but of no op."""

    name = "runner_cpu"
    op = "runner"

    def sources_files(self) -> Sequence[StrPath]:
        folder = os.path.dirname(os.path.realpath(__file__))
        return [os.path.join(folder, f"{name}.cpp") for name in ("runner", "elementwise")]
