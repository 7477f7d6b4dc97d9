"""Many rows go to torch's bfloat16 product where it has AMX and we do not."""

import pytest
import torch

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.core.machine import this_machine
from kernel_loader.extensions.ops.quantized import onednn
from kernel_loader.extensions.ops.quantized.samples import random_weight
from kernel_loader.extensions.shared.products.libraries import BlockProducts
from kernel_loader.op_builder import isa as isas
from tests.support.conformance import assert_conforms, samples_of


@pytest.mark.parametrize(
    ("in_torch", "in_ours", "rows", "dtype", "backends"),
    [
        (True, False, 256, torch.bfloat16, ["onednn", "reference"]),
        (True, False, 255, torch.bfloat16, ["cpu", "cpu"]),
        (True, False, 256, torch.float32, ["cpu", "cpu"]),
        (True, True, 256, torch.bfloat16, ["cpu", "cpu"]),
        (False, False, 256, torch.bfloat16, ["cpu", "cpu"]),
    ],
)
def test_who_serves(in_torch, in_ours, rows, dtype, backends, monkeypatch):
    """A layer calls `quantized_linear` in place of the reference of `fused_linear`."""
    monkeypatch.setenv("KERNEL_LOADER_ISA", isas.supported_isas()[-1])
    monkeypatch.setitem(vars(this_machine()), "has_matrix_units", in_torch)
    monkeypatch.setattr(
        isas, "cpu_has", lambda name, real=isas.cpu_has: name == "amx" or real(name)
    )
    monkeypatch.setattr(BlockProducts, "_would_load", lambda self, isa: in_ours)
    x = torch.zeros(rows, 32, dtype=dtype)
    weight, loader = random_weight(Draw(0, dtype), "q8_0", 8, 32), KernelLoader(strict=True)
    alone = loader.load("quantized_linear").select(x, weight)
    fused = loader.load("fused_linear").select(x, [weight])
    assert [name.rpartition("_")[2] for name in (alone, fused)] == backends


@pytest.mark.parametrize("case", samples_of("quantized_linear").cases, ids=str)
def test_matches_float64_in_several_slabs(case, monkeypatch):
    monkeypatch.setitem(vars(this_machine()), "has_matrix_units", True)
    monkeypatch.setattr(onednn, "_SLAB_VALUES", 2 * 32 * 512)
    assert_conforms("quantized_linear_onednn", case.arguments("bfloat16"), "bfloat16", case.grad)
