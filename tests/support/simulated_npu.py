"""A pytest plugin that gives the process an `npu` device and a `torch_npu`, for good.

Tensors live on the CPU behind a wrapper. The operators have the real schemas, read from the wheel
that TORCH_NPU_WHEEL names, and the bodies in `npu_operators`.
"""

import os
import re
import sys
import types
import zipfile

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

from tests.support.npu_operators import OPERATORS

aten = torch.ops.aten


class NpuTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device="npu:0", **layout
        )
        tensor.held = held
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"NpuTensor({self.held})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        leaves = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")

        def unwrap(value):
            if isinstance(value, NpuTensor):
                return value.held
            if isinstance(value, torch.Tensor) and value.dim() and op is not aten.copy_.default:
                raise RuntimeError(f"{op} got tensors on both npu and {value.device}")
            return value

        def wrap(value):
            return NpuTensor(value) if isinstance(value, torch.Tensor) and not leaves else value

        result = op(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
        written = op._schema.arguments[0].alias_info
        return args[0] if written and written.is_write else tree_map(wrap, result)


class NpuModule(backend_registration._DummyBackendModule):
    def get_device_name(self, index):
        return "simulated Ascend"

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def _factory(op):
    def make(*args, **kwargs):
        return NpuTensor(op(*args, **{**kwargs, "device": "cpu"}))

    return make


def _copy(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def _schemas():
    with zipfile.ZipFile(os.environ["TORCH_NPU_WHEEL"]) as wheel:
        text = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    return {name: schema for schema, name in re.findall(r"func: ((\w+)\(.*)", text)}


backend_registration._setup_privateuseone_for_python_backend("npu", NpuModule())
_DEVICE = torch.library.Library("aten", "IMPL", "PrivateUse1")
for _op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
    _DEVICE.impl(_op, _factory(_op))
_DEVICE.impl("_copy_from", _copy)
_AUTOCAST = torch.library.Library("_", "IMPL", "AutocastPrivateUse1")
_AUTOCAST.fallback(torch.library.fallthrough_kernel)

_OPERATORS, _SCHEMAS = torch.library.Library("npu", "DEF"), _schemas()
sys.modules["torch_npu"] = torch_npu = types.ModuleType("torch_npu")
for _body in OPERATORS:
    _OPERATORS.define(_SCHEMAS[_body.__name__])
    _OPERATORS.impl(_body.__name__, _body, "CompositeImplicitAutograd")
    setattr(torch_npu, _body.__name__, getattr(torch.ops.npu, _body.__name__))
