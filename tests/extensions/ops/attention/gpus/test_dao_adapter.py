"""The flash-attn adapter, against stand-ins that have the real kernels' checks and quirks."""

import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernel_loader import KernelLoader, NoKernelError, SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.ops.attention.samples.cases import attention_case
from tests.extensions.ops.attention.gpus import flash_attn_stand_in
from tests.extensions.ops.attention.gpus.gpu_cases import ADAPTER_CASES, examples, random_cases
from tests.extensions.ops.attention.gpus.pretend import (
    DAO,
    TORCH_CUDA,
    case_named,
    check,
    check_if_served,
    deterministic_mode,
    load,
    pretend,
    refusal,
)
from tests.support.machines import A100, B200, H100, RTX5090, machine

PACKAGES = {
    2: {"flash-attn": "2.8.3"},
    3: {"flash-attn-3": "3.0.0"},
    4: {"flash-attn-4": "4.0.0b43"},
}
ALL = PACKAGES[2] | PACKAGES[3] | PACKAGES[4]
# What each generation has no argument for.
LACKS = {2: {"sinks"}, 3: {"sinks", "alibi_slopes"}, 4: {"alibi_slopes"}}


@pytest.fixture
def calls(monkeypatch):
    return flash_attn_stand_in.install(monkeypatch)


@pytest.fixture(params=PACKAGES)
def generation(request, monkeypatch, calls):
    pretend(monkeypatch, machine(H100, packages=PACKAGES[request.param]))
    return request.param


@pytest.mark.parametrize("case", ADAPTER_CASES, ids=str)
def test_matches_float64_or_refuses(generation, case):
    arguments = case.arguments("bfloat16")
    beyond = arguments.keys() & {"attn_mask", *LACKS[generation]} or case.name == "largest_head"
    beyond = beyond or (generation == 2 and case.name == "causal_alibi_lse")
    assert check_if_served(DAO, case, "bfloat16") == (not beyond)


@examples(25)
@given(case=random_cases(12, softcap=st.sampled_from([None, 3.0]), return_lse=st.booleans()))
def test_random_calls_match_float64(generation, case):
    assert check_if_served(DAO, case, "float16")


def test_passes_the_self_check(monkeypatch, generation):
    pretend(monkeypatch, machine(H100, packages=PACKAGES[generation]), self_check=True)
    check(DAO, case_named("padded_right"), "float16")


def test_aligned_inputs_are_not_copied(generation, calls):
    arguments = case_named("heads_first").arguments("float16")
    load(DAO)(**arguments)
    assert [q is arguments["q"] for _, q, _ in calls] == [True]


def test_a_misaligned_gradient_is_copied(generation):
    arguments = with_grad(case_named("plain").arguments("float16"), "q")
    out, grads = load(DAO)(**arguments), []
    wide = torch.ones(*out.shape[:-1], 65, dtype=out.dtype)
    for grad in (wide[..., 1:], wide[..., 1:].clone()):
        grads += torch.autograd.grad(out, arguments["q"], grad, retain_graph=True)
    assert torch.equal(*grads)


def test_a_nan_query_gives_a_nan_lse(generation):
    arguments = case_named("causal_more_keys").arguments("float16")
    arguments["q"][0, 3, 1, 0] = torch.nan
    _, lse = load(DAO)(**arguments)
    assert lse.isnan().nonzero().tolist() == [[0, 1, 3]]


@pytest.mark.parametrize(
    ("gpu", "options", "expected"),
    [
        (A100, {}, 2),
        (H100, {}, 3),
        (B200, {}, 4),
        (H100, {"dropout_p": 0.1}, 2),
        (B200, {"alibi_slopes": torch.ones(2)}, 2),
        (H100, {"sinks": torch.ones(2)}, 4),
    ],
)
def test_each_call_goes_to_the_best_generation(monkeypatch, calls, gpu, options, expected):
    pretend(monkeypatch, machine(gpu, packages=ALL))
    arguments = case_named("plain").arguments("float16") | options
    load(DAO)(**arguments)
    assert [number for number, _, _ in calls] == [expected]
    assert f"through flash-attn {expected}" in load(DAO).explain(**arguments)


def test_dropout_reaches_the_kernel_unless_it_drops_all(monkeypatch, calls):
    pretend(monkeypatch, machine(A100, packages=ALL))
    arguments = case_named("plain").arguments("float16")
    assert load(DAO)(**arguments, dropout_p=0.25).any()
    assert not load(DAO)(**arguments, dropout_p=1.0).any()
    assert [keywords.get("dropout_p") for _, _, keywords in calls] == [0.25, None]


def test_deterministic_mode_reaches_the_kernel(generation, calls):
    with deterministic_mode():
        load(DAO)(**with_grad(case_named("plain").arguments("float16"), "q"))
    assert calls[0][2]["deterministic"] is True


@pytest.mark.parametrize("compiled", [False, True])
def test_the_generation_follows_deterministic_mode(monkeypatch, calls, compiled):
    pretend(monkeypatch, machine(H100, packages=PACKAGES[2] | PACKAGES[3]))
    arguments = with_grad(attention_case("wide", 1, 3, 3, (1, 1), 200).arguments("float16"), "q")
    kernel = load(DAO)
    if compiled:  # the stand-ins cannot be traced, so each answers with its number
        for number, name in flash_attn_stand_in.MODULES.items():
            sys.modules[name].flash_attn_func = lambda q, *_, n=number, **__: q * 0 + n
        torch.compiler.reset()
        kernel = torch.compile(kernel, backend="eager", fullgraph=True)
    for enabled, expected in ((False, 3), (True, 2), (False, 3)):
        with deterministic_mode(enabled):
            out = kernel(**arguments)
        assert (out.max() if compiled else calls[-1][0]) == expected


def test_packed_sequences_with_a_window_compile_whole(monkeypatch, calls):
    pretend(monkeypatch, machine(A100, packages=PACKAGES[2]))
    sys.modules["flash_attn"].flash_attn_varlen_func = lambda q, k, v, **_: q + 1
    x = torch.zeros(7, 2, 8, dtype=torch.float16)
    torch.compiler.reset()
    compiled = torch.compile(load(DAO), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x, x, x, SeqLenInfo.from_lengths([3, 4]), window=(1, 1)), x + 1)


def test_another_backend_trains_where_there_is_no_deterministic_backward(monkeypatch, calls):
    pretend(monkeypatch, machine(RTX5090, packages=PACKAGES[4]))
    kernel = KernelLoader(strict=True, disable=["*_cpu"]).load("flash_attention")
    arguments = with_grad(case_named("plain").arguments("float16"), "q")
    assert kernel.select(**arguments) == DAO
    with deterministic_mode():
        assert kernel.select(**arguments) == TORCH_CUDA
        with torch.no_grad():
            assert kernel.select(**arguments) == DAO


def test_one_compiled_query_is_not_taken_for_an_eager_one(monkeypatch, calls):
    pretend(monkeypatch, machine(B200, packages=PACKAGES[4]))
    kernel = KernelLoader(strict=True, disable=["*_cpu", TORCH_CUDA]).load("flash_attention")
    arguments = attention_case("decode", 1, 1, 300, (2, 2), 8).arguments("float16")
    eager = kernel(**arguments)
    torch.compiler.reset()
    compiled = torch.compile(kernel, backend="eager", fullgraph=True)(**arguments)
    assert [number for number, _, _ in calls] == [4]
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backward", [False, True])
def test_grouped_heads_of_unequal_sizes_on_h100(monkeypatch, calls, backward):
    pretend(monkeypatch, machine(H100, packages=PACKAGES[4]), self_check=True)
    check(DAO, attention_case("split", 1, 5, 7, (4, 2), 192, value_dim=128), "float16", backward)


def test_a_failed_import_is_broken_and_shows_its_error(monkeypatch, tmp_path, registry):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    pretend(monkeypatch, machine(A100, packages=PACKAGES[2]))
    with pytest.warns(match=f"{DAO} is broken.*flash-attn 2.*undefined symbol.*reinstall"):
        attention = KernelLoader().load("flash_attention")
    assert attention.select(**case_named("plain").arguments("float16")) != DAO


def test_a_bare_folder_is_not_taken_for_flash_attn_2(monkeypatch, calls):
    """That is what flash-attn 4 leaves under the name."""
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))
    pretend(monkeypatch, machine(H100, packages=PACKAGES[4]))
    check(DAO, case_named("plain"), "float16")
    with_dropout = attention_case("dropout", 1, 4, 4, (1, 1), 8, dropout_p=0.1)
    assert refusal(DAO, with_dropout, "float16") == "flash-attn 4 does not support dropout"

    pretend(monkeypatch, machine(H100, packages=PACKAGES[2]))
    with pytest.raises(NoKernelError, match="no attribute 'flash_attn_func'"):
        load(DAO)
