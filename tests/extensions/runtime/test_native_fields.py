"""C++ launches get their arguments by name and type, in the layout that each field asks for."""

from typing import Literal

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from kernel_loader import KernelLoader, NoKernelError, Op, _CppExtension
from tests.dispatch.toys import ROOT, run_python

SOURCE = """
#include <kernel_loader.h>
struct Args { KL_FIELDS(%s) %s };
static kl::Error run(const Args& a) { %s }
KL_EXPORT(forward, Args, run)
"""
FIELDS = "double by; kl::FlatTensor out; int64_t sign; kl::RowTensor x; kl::Tensor unused{};"
BODY = """
  KL_REQUIRE(!a.unused && a.by != 13, "by is unlucky");
  const int64_t n = a.x.size[a.x.dims - 1];
  for (int64_t i = 0; i < a.out.count(); ++i) {
    int64_t offset = i % n;
    for (int64_t dim = a.x.dims - 2, row = i / n; dim >= 0; row /= a.x.size[dim--]) {
      offset += row % a.x.size[dim] * a.x.stride[dim];
    }
    a.out.values<float>()[i] = a.x.values<float>()[offset] + (a.sign ? -a.by : a.by);
  }
  return nullptr;
"""


def shift(x: Tensor, by: float = 1.0, sign: Literal["+", "-"] = "+"):
    return x + (by if sign == "+" else -by)


def load(folder, fields, body="return nullptr;", outside=""):
    source = folder / "shift.cpp"
    source.write_text(SOURCE % (fields, outside, body))
    members = {"name": "shift_cpp", "sources_files": lambda self: [source]}
    op = KernelLoader.register_extension(Op("shift", [type("Cpp", (_CppExtension,), members)]))
    op.reference(shift)
    op.outputs("out")(lambda x: torch.empty_like(x))  # keeps the strides of a transposed x
    return KernelLoader().load("shift_cpp")


def test_fields_arrive_by_name_in_any_order_and_layout(tmp_path):
    kernel, whole = load(tmp_path, FIELDS, BODY), torch.arange(96.0).view(2, 3, 2, 2, 4)
    views = (whole, whole.transpose(0, 2), whole[0, 0, 0].t(), whole[..., ::2], whole[:0])
    for x in (*views, whole[0, 0, 0, 0, 1], whole[0, :, 0, 0, :1].expand(3, 5)):
        for _ in range(2):
            assert_close(kernel(x, 0.5, "-"), x - 0.5)
    with pytest.raises(ValueError, match="by is unlucky"):
        kernel(whole, 13.0, "-")


@pytest.mark.parametrize(
    ("fields", "outside", "message"),
    [
        (FIELDS.replace("double by", "double yb"), "", "takes 'yb', which is none of x, by, sign"),
        (FIELDS.replace("double by;", ""), "", "does not take by"),
        (FIELDS.replace("double", "int64_t"), "", "has int64_t by, which must be double"),
        (FIELDS.replace("kl::RowTensor", "double"), "", "has double x, which must be Tensor or"),
        (FIELDS.replace("kl::FlatTensor out;", ""), "", "takes none of its outputs"),
        (FIELDS.replace("double", "float"), "", "has the field 'float by'"),
        (FIELDS, "double more;", "declare every field inside KL_FIELDS"),
    ],
)
def test_a_field_that_does_not_fit_is_named_when_it_loads(tmp_path, fields, outside, message):
    with pytest.raises(NoKernelError, match=message):
        load(tmp_path, fields, outside=outside)


PLUGIN = """
import torch
from kernel_loader import KernelLoader
from squared_relu import EXTENSIONS

for extension in EXTENSIONS:
    KernelLoader.register_extension(extension)
import squared_relu.__main__

kernel, x = KernelLoader(strict=True).load("squared_relu"), torch.tensor([1.0, 2.0])
print(torch.func.jvp(kernel, (x,), (torch.ones(2),))[1].tolist())
print(torch.compile(lambda x: kernel(x), fullgraph=True, backend="aot_eager")(x).tolist())
print(torch.func.grad(lambda x: kernel(x).sum())(x).tolist())
"""


def test_the_example_plugin():
    lines = run_python(PLUGIN, path=[ROOT / "examples/plugin"]).stdout.splitlines()
    assert lines[:3] + lines[-4:] == [
        "float32: squared_relu_cpp",
        "float64: squared_relu_reference",
        "with a gradient: squared_relu_cpp",
        "a state: running_peak_cpp",
        *("[2.0, 4.0]", "[1.0, 4.0]", "[2.0, 4.0]"),
    ]
