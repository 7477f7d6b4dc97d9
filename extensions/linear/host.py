"""On which CPUs, and for which calls, there is a faster matrix product than torch's own."""

import functools
import platform
from typing import NamedTuple

from kernel_loader.op_builder.isa import supported_isas


class Host(NamedTuple):
    # torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD.
    slow_float32: bool
    # The half dtypes for which torch has no tuned product here: widening them is much faster.
    slow_halves: tuple[str, ...]

    def onednn_wins(self, dtype: str, size: str | None) -> bool:
        """An unknown size, while torch.compile traces, is judged again when the call runs."""
        if dtype == "float32":
            return self.slow_float32 and size in ("large", None)
        return dtype in self.slow_halves and size != "small"


def product_size(rows: int, weight_elements: int) -> str:
    """With few rows, reading the weight is the whole cost; with little work, the set-up is."""
    work = rows * weight_elements
    if rows < 8 or work < 1 << 18:
        return "small"
    return "medium" if rows < 32 or work < 1 << 23 else "large"


@functools.cache
def this_host() -> Host:
    import torch

    isas = supported_isas()
    if "avx2" not in isas or onednn_problem():
        return Host(False, ())
    probes = {"bfloat16": "_is_mkldnn_bf16_supported", "float16": "_is_mkldnn_fp16_supported"}
    tuned = {name for name, probe in probes.items() if getattr(torch.ops.mkldnn, probe, bool)()}
    return Host(
        slow_float32="avx512" in isas and torch.backends.mkl.is_available() and _is_amd(),
        slow_halves=tuple(name for name in probes if name not in tuned),
    )


def onednn_problem() -> str | None:
    """Why torch's entry point to oneDNN, which is private, cannot be used."""
    import torch

    if not torch.backends.mkldnn.is_available():
        return "this torch was built without oneDNN"
    entry = getattr(getattr(torch.ops.mkldnn, "_linear_pointwise", None), "default", None)
    names = [argument.name for argument in entry._schema.arguments] if entry else []
    if names != ["X", "W", "B", "attr", "scalars", "algorithm"]:
        return f"torch {torch.__version__} has no mkldnn._linear_pointwise of the form that we know"
    return None


def _is_amd() -> bool:
    try:
        with open("/proc/cpuinfo") as lines:
            vendor = next((line for line in lines if line.startswith("vendor_id")), "")
    except OSError:
        vendor = platform.processor()
    return "AuthenticAMD" in vendor
