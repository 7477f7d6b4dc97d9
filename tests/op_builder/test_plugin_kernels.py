"""What other packages' kernels get from kernel_loader.h and `for_each_isa`."""

import ctypes

import pytest
import torch

from kernel_loader import _CppExtension
from kernel_loader.op_builder import isa

CONVERTS = """
#include <kernel_loader.h>

struct Forward {
  KL_FIELDS(kl::FlatTensor x, out;)
};
static kl::Error forward(const Forward& a) {
  kl::with_float_type(a.x.dtype, [&](auto from) {
    kl::with_float_type(a.out.dtype, [&](auto to) {
      for (int64_t i = 0, n = a.x.count(); i < n; ++i) {
        const float wide = kl::widen(a.x.values<decltype(from)>()[i]);
        a.out.values<decltype(to)>()[i] = kl::narrow<decltype(to)>(wide);
      }
    });
  });
  return nullptr;
}
KL_EXPORT(forward, Forward, forward)
"""


def test_widen_and_narrow_agree_with_torch_on_every_value_and_tie(extension_of):
    converts = extension_of(_CppExtension, CONVERTS, cxx_flags=["-O3"])
    converts.for_each_isa = True
    forward = converts.load().forward
    for dtype in (torch.bfloat16, torch.float16):
        every = torch.arange(-(2**15), 2**15).short().view(dtype)
        ties = ((every[:-1].double() + every[1:].double()) / 2).float()
        ties = torch.cat([ties, torch.tensor([65520.0, -65520.0])]).view(torch.int32)
        seeded = torch.Generator().manual_seed(0)
        drawn = torch.randint(-(2**31), 2**31, (2**16,), generator=seeded).int()
        wide = torch.cat([ties - 1, ties, ties + 1, drawn]).view(torch.float32)
        for x, to in [(every, torch.float32), (every.float(), dtype), (wide, dtype)]:
            forward(x=x, out=(out := torch.empty_like(x, dtype=to)))
            torch.testing.assert_close(out, x.to(to), rtol=0, atol=0, equal_nan=True)
            assert (out.signbit() == x.signbit())[~x.isnan()].all()


@pytest.mark.parametrize("name", sorted({"generic", isa.supported_isas()[-1]}))
def test_a_plugin_gets_the_build_for_the_chosen_instruction_set(extension_of, monkeypatch, name):
    monkeypatch.setenv("KERNEL_LOADER_ISA", name)
    tiny = extension_of(_CppExtension)
    tiny.for_each_isa = True

    assert ctypes.CFUNCTYPE(ctypes.c_char_p)(("isa", tiny.build_jit()))().decode() == name
    assert tuple(spec.isa for spec in tiny.build_aot()) == isa.architecture_isas()
    assert all({*isa.ISAS[spec.isa].flags} <= {*spec.cxx_flags} for spec in tiny.build_aot())
