"""The C++ kernels that help to write blocks. Plain torch does their work where they cannot."""

import functools

from torch import Tensor

from kernel_loader.extensions.core.modes import can_read
from kernel_loader.extensions.core.refusal import RefusalError
from kernel_loader.extensions.runtime.native import NativeLibrary
from kernel_loader.extensions.shared.products.libraries import BlockProducts


def kernels_for(values: Tensor) -> NativeLibrary | None:
    return _library() if values.is_cpu and type(values) is Tensor and can_read(values) else None


@functools.cache
def _library() -> NativeLibrary | None:
    try:
        return NativeLibrary(BlockProducts().build_jit())
    except RefusalError:
        return None
