"""`prefer`, `disable`, `strict`, and their environment variables."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_loader import KernelLoader, NoKernelError
from kernel_loader.op_builder.isa import ISAS, supported_isas
from tests.dispatch.toys import our_warnings, raising, toy

X = torch.ones(2)
NAMES = ("toy_a", "toy_b", "toy_c", "toy_d")


@pytest.fixture(autouse=True)
def toys(registry):
    for position, name in enumerate(NAMES):
        toy(name, priority=10 - position)


def server(**arguments):
    return KernelLoader(**arguments).load("toy")(X)


def test_the_choice_follows_the_rule_for_any_mix_of_settings():
    some = st.lists(st.sampled_from(NAMES), unique=True)

    @settings(derandomize=True, deadline=None, max_examples=60, database=None)
    @given(st.tuples(*[st.integers(0, 2)] * 4), some, some, some)
    def check(priorities, prefer, disable, refusing):
        for name, priority in zip(NAMES, priorities, strict=True):
            toy(name, priority=priority, dtypes=("float16",) if name in refusing else None)
        by_priority = [n for p in (2, 1, 0) for i, n in enumerate(NAMES) if priorities[i] == p]
        able = [name for name in prefer + by_priority if name not in disable + refusing]
        if able:
            assert server(prefer=prefer, disable=disable) == able[0]
        else:
            with pytest.raises(NoKernelError):
                server(prefer=prefer, disable=disable)

    check()


@pytest.mark.parametrize(
    "text", ["toy_a,toy_b", "toy_a toy_b", " TOY_A ,\tToy_B, ", "toy_[ab]", "*_a, t?y_b"]
)
def test_names_and_globs_by_commas_or_spaces_in_any_case(text, monkeypatch):
    assert server(disable=text) == server(disable=[text]) == "toy_c"
    monkeypatch.setenv("KERNEL_LOADER_DISABLE", text)
    assert server() == "toy_c"


def test_a_name_with_capitals_can_be_disabled():
    toy("toy_Loud", priority=50)
    assert server() == KernelLoader().load("toy_Loud")(X) == "toy_Loud"
    assert server(disable=["toy_Loud"]) == "toy_a"


def test_an_argument_replaces_its_variable_and_no_other(monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_PREFER", "toy_d toy_c")
    monkeypatch.setenv("KERNEL_LOADER_DISABLE", "toy_a toy_d")
    assert server() == "toy_c"
    assert server(prefer=[]) == "toy_b"
    assert server(disable=[]) == "toy_d"
    assert server(prefer=["toy_a"], disable=["toy_b"]) == "toy_a"


def test_patterns_may_come_from_a_generator_and_serve_many_loads():
    loader = KernelLoader(disable=(name for name in NAMES[:2]))
    assert loader.load("toy")(X) == loader.load("toy")(X) == "toy_c"


def test_loading_by_name_ignores_prefer_and_disable(monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_DISABLE", "*")
    assert KernelLoader().load("toy_c")(X) == "toy_c"
    assert KernelLoader(prefer=["toy_a"], disable=["toy_c"]).load("toy_c")(X) == "toy_c"


@pytest.mark.parametrize("variable", ["KERNEL_LOADER_PREFER", "KERNEL_LOADER_DISABLE"])
def test_a_name_that_matches_nothing_warns_once(variable, monkeypatch):
    monkeypatch.setenv(variable, "flash_attention_spda")
    with our_warnings() as warned:
        assert server() == server() == "toy_a"
    (warning,) = warned
    assert variable in str(warning.message)
    assert "flash_attention_sdpa" in str(warning.message)


def test_a_name_from_another_op_or_machine_is_no_mistake():
    assert server(prefer=["*_sdpa"], disable=["flash_attention_npu"]) == "toy_a"


@pytest.mark.parametrize("value", ["1", "true", "YES", "On", " 1 "])
def test_strict_is_switched_on(value, monkeypatch):
    toy("toy_a", priority=10, load=raising(ImportError("no")))
    monkeypatch.setenv("KERNEL_LOADER_STRICT", value)
    with pytest.raises(NoKernelError, match="strict"):
        server()
    with pytest.warns(UserWarning, match="toy_a is broken"):
        assert server(strict=False) == "toy_b"


@pytest.mark.parametrize("value", ["0", "False", "no", "OFF", ""])
def test_strict_is_switched_off(value, monkeypatch):
    toy("toy_a", priority=10, load=raising(ImportError("no")))
    monkeypatch.setenv("KERNEL_LOADER_STRICT", value)
    with pytest.warns(UserWarning, match="toy_a is broken"):
        assert server() == "toy_b"


@pytest.mark.parametrize("name", ["STRICT", "SELF_CHECK", "JIT", "ISA"])
def test_a_value_that_means_nothing_is_an_error_naming_the_variable(name, monkeypatch):
    monkeypatch.setenv(f"KERNEL_LOADER_{name}", "maybe")
    with pytest.raises(ValueError, match=f"KERNEL_LOADER_{name} is 'maybe'"):
        KernelLoader().load("flash_attention")


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa not in supported_isas()])
def test_an_instruction_set_that_the_cpu_lacks_is_an_error(isa, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_ISA", isa)
    with pytest.raises(ValueError, match="which this CPU lacks"):
        KernelLoader().load("flash_attention")


def test_without_jit_an_unbuilt_kernel_is_merely_absent(qkv, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNEL_LOADER_CACHE", str(tmp_path))
    monkeypatch.setenv("KERNEL_LOADER_JIT", "0")
    kernel = KernelLoader(strict=True).load("flash_attention")
    assert kernel.select(*qkv) == "flash_attention_sdpa"
    assert "KERNEL_LOADER_JIT=0" in kernel.explain(*qkv)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_compiler_warns_once_with_the_mend(qkv, monkeypatch, tmp_path):
    monkeypatch.setenv("KERNEL_LOADER_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with our_warnings() as warned:
        kernel = KernelLoader().load("flash_attention")
        assert kernel.select(*qkv) == kernel.select(*qkv, causal=True) == "flash_attention_sdpa"
    (warning,) = warned
    assert "no C++ compiler" in str(warning.message)
    assert "install g++" in str(warning.message)
    with pytest.raises(NoKernelError, match=r"no C\+\+ compiler"):
        KernelLoader(strict=True).load("flash_attention")


@pytest.mark.parametrize(
    ("argument", "value"),
    [("prefer", 3), ("prefer", [None]), ("disable", b"toy_a"), ("disable", True), ("strict", "no")],
)
def test_a_bad_setting_is_named(argument, value):
    with pytest.raises(TypeError, match=argument):
        KernelLoader(**{argument: value})
