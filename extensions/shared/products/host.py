"""On which CPUs, and for which calls, there is a faster matrix product than torch's own."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from kernel_loader.extensions.core.machine import Machine
from kernel_loader.op_builder.isa import cpu_vendor, supported_isas


class Host(NamedTuple):
    # torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD.
    slow_float32: bool
    # The half dtypes for which torch has no tuned product here: widening them is much faster.
    slow_halves: tuple[str, ...]
    has_avx2: bool = True

    def onednn_wins(self, dtype: str, size: str) -> bool:
        if dtype == "float32":
            return self.slow_float32 and size == "large"
        return dtype in self.slow_halves and size != "small"

    def torch_wins(self, dtype: str, traits: Collection[str], machine: Machine) -> bool:
        """Over our own kernel. A compiled call has no traits, and counts as one of many rows."""
        few, some = "few_rows" in traits, "some_rows" in traits
        if dtype in self.slow_halves:
            return False
        if "flat" in traits or ("thin" in traits and dtype != "float32"):
            return True
        if few:
            return False
        if not self.has_avx2:  # as on Arm, where torch may use matrix instructions
            return True
        if dtype == "float32":
            return not (some or self.slow_float32)
        return machine.has_matrix_units or (some and "transposed" in traits)


def product_size(rows: int, weight_elements: int) -> str:
    """With few rows, reading the weight is the whole cost; with little work, the set-up is."""
    work = rows * weight_elements
    if rows < 8 or work < 1 << 18:
        return "small"
    return "medium" if rows < 32 or work < 1 << 23 else "large"


def shape_traits(rows: int, outputs: int, inputs: int, is_transposed: bool) -> tuple[str, ...]:
    """What decides between our kernel and torch's, more finely than the size that `tune` keeps."""
    if rows * outputs * inputs <= 1 << 13:
        return ("few_rows",)  # the call itself is the cost
    sums = rows * outputs
    traits = {
        "few_rows": rows <= 8,
        "some_rows": 8 < rows <= 128 or (rows > 8 and outputs == 1),
        # So few inputs that packing and storing are all the work.
        "flat": (inputs < 8 and sums >= 1 << 16)
        or (inputs < 64 and outputs >= 1024 and rows <= 32),
        # So few inputs or outputs that they outweigh bfloat16's dot products.
        "thin": (inputs < 192 and sums >= 1 << 18) or (8 < outputs <= 64 and rows > 256),
        "transposed": is_transposed,
    }
    return tuple(name for name, holds in traits.items() if holds)


@functools.cache
def this_host() -> Host:
    import torch

    isas, has_onednn = supported_isas(), torch.backends.mkldnn.is_available()
    probes = {"bfloat16": "_is_mkldnn_bf16_supported", "float16": "_is_mkldnn_fp16_supported"}
    tuned = {
        n for n, ask in probes.items() if has_onednn and getattr(torch.ops.mkldnn, ask, bool)()
    }
    with_mkl_on_amd = torch.backends.mkl.is_available() and cpu_vendor() == "AuthenticAMD"
    return Host(
        slow_float32="avx512" in isas and with_mkl_on_amd,
        slow_halves=tuple(name for name in probes if name not in tuned),
        has_avx2="avx2" in isas,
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
