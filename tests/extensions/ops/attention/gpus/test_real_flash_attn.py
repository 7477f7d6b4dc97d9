"""The adapter against flash-attn's own Python code, on tensors that hold no values.

This shows that it takes our argument names, shapes and dtypes. Generations 2 and 4 share a folder
name, so each runs in its own process.
"""

import contextlib
import importlib
import importlib.metadata
import sys
import types

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.ops.attention.samples.cases import attention_case
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.extensions.ops.attention.gpus.gpu_cases import ADAPTER_CASES
from tests.extensions.ops.attention.gpus.pretend import (
    DAO,
    case_named,
    deterministic_mode,
    load,
    pretend,
    refusal,
)
from tests.support.machines import A100, B200, H100, RTX5090, machine

pytestmark = pytest.mark.slow

SPECIAL_CASES = (
    attention_case("dropout", 2, 5, 7, (2, 1), 16, dropout_p=0.1),
    attention_case("grouped_narrow", 1, 5, 7, (4, 2), 64),
    attention_case("grouped_split", 1, 5, 7, (4, 2), 192, value_dim=128),
    attention_case("widest", 1, 5, 7, (2, 2), 256, causal=True, window=(2, 0)),
)


def installed(distribution):
    return {distribution: importlib.metadata.version(distribution)}


def assert_shapes_match(kernel, case, backward, fake_mode=None):
    arguments = case.arguments("bfloat16")
    expected = textbook(**{name: x for name, x in arguments.items() if name != "dropout_p"})
    emptied = fake_mode.from_tensor if fake_mode else lambda x: x.to("meta")
    arguments = {name: emptied(x) if torch.is_tensor(x) else x for name, x in arguments.items()}
    with fake_mode or contextlib.nullcontext():
        arguments = with_grad(arguments, case.grad if backward else ())
        got = kernel(**arguments)
        got, expected = (list(x) if isinstance(x, tuple) else [x] for x in (got, expected))
        if backward:
            leaves = [arguments[name] for name in case.grad]
            got += torch.autograd.grad(got[0].sum(), leaves)
            expected += leaves
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in expected]


def assert_serves(at_least, fake_mode=None):
    def serves(case, backward):
        if accepted := not refusal(DAO, case, "bfloat16", backward):
            assert_shapes_match(load(DAO), case, backward, fake_mode)
        return accepted

    cases = (*ADAPTER_CASES, *SPECIAL_CASES)
    assert sum(serves(case, backward) for case in cases for backward in (False, True)) >= at_least
    with deterministic_mode():
        for case in SPECIAL_CASES:
            serves(case, backward=True)


@pytest.fixture
def flash_attn_2(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_2_cuda", types.ModuleType("flash_attn_2_cuda"))
    pretend(monkeypatch, machine(A100, packages=installed("flash-attn")))


def test_generation_2(flash_attn_2):
    assert_serves(at_least=80)


@pytest.mark.parametrize("name", ["packed", "padded_right", "tall_left_window"])
def test_generation_2_traces_under_torch_compile(flash_attn_2, name):
    compiled = torch.compile(load(DAO), backend="aot_eager", fullgraph=True)
    assert_shapes_match(compiled, case_named(name), backward=True)


def test_oldest_release(flash_attn_2):
    """Before 2.7 it has no rules for tensors without values, so its binary must answer."""

    def forward(q, k, v, *_):
        out = torch.empty_like(q)
        return out, q, k, v, out, q.new_empty(0), None, None

    def backward(grad, q, k, v, out, lse, grad_q, grad_k, grad_v, *_):
        return grad_q, grad_k, grad_v, None

    binary = sys.modules["flash_attn_2_cuda"]
    binary.fwd = binary.varlen_fwd = forward
    binary.bwd = binary.varlen_bwd = backward
    assert_serves(at_least=50)


def test_calls_in_one_graph_each_get_their_own_generation(monkeypatch):
    """Generation 3's name is given to a module that returns ones, and 2's to one of zeros."""
    for name, fill in (("flash_attn", torch.zeros_like), ("flash_attn_interface", torch.ones_like)):
        module = types.ModuleType(name)
        module.flash_attn_func = module.flash_attn_varlen_func = lambda q, *_, f=fill, **__: f(q)
        monkeypatch.setitem(sys.modules, name, module)
    pretend(monkeypatch, machine(H100, packages={"flash-attn": "2.8.3", "flash-attn-3": "3.0.0"}))
    kernel, x = load(DAO), torch.ones(1, 1, 1, 8, dtype=torch.float16)

    @torch.compile(backend="eager", fullgraph=True)
    def both(x):
        return kernel(x, x, x).sum(), kernel(x, x, x, dropout_p=0.1).sum()

    assert both(x) == (8, 0)


def test_generation_2_without_its_binary_is_broken(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        monkeypatch.delitem(sys.modules, name)
    pretend(monkeypatch, machine(A100, packages=installed("flash-attn")))
    with pytest.raises(RuntimeError, match=r"importing flash-attn 2 failed.*flash_attn_2_cuda"):
        load(DAO)


def test_generation_3(monkeypatch):
    """Its source comes with generation 2's, as the package `hopper`."""
    for name in ("flash_attn_3", "flash_attn_3._C"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    interface = importlib.import_module("hopper.flash_attn_interface")
    interface.flash_attn_3_cuda = types.SimpleNamespace(
        fwd=lambda q, k, v, *_: (q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(0)),
        bwd=lambda *_: [None] * 4,
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", interface)
    version = sys.modules["hopper"].__version__
    pretend(monkeypatch, machine(H100, packages={"flash-attn-3": version}))
    assert_serves(at_least=60)


@pytest.mark.parametrize("gpu", [A100, H100, B200, RTX5090], ids=str)
def test_generation_4(monkeypatch, gpu):
    """Its checks and its choice of kernel run; only the compiler is left out."""
    from cutlass.base_dsl.arch import Arch
    from cutlass.cutlass_dsl import BaseDSL

    arch = gpu.generation.replace("sm", "sm_")
    target = getattr(Arch, arch if gpu is A100 else f"{arch}a")
    monkeypatch.setattr(BaseDSL, "get_arch_enum", lambda self: target)
    monkeypatch.setenv("FLASH_ATTENTION_ARCH", arch)
    monkeypatch.setenv("FLASH_ATTENTION_NUM_SMS", "132")
    monkeypatch.setattr("cutlass.cute.compile", lambda *args, **options: object())
    importlib.import_module("flash_attn.cute.interface")._get_device_arch.cache_clear()
    assert not hasattr(sys.modules["flash_attn"], "flash_attn_func")
    pretend(monkeypatch, machine(gpu, packages=installed("flash-attn-4")))
    assert_serves(at_least=35, fake_mode=FakeTensorMode(allow_non_fake_inputs=True))
