"""Which extension serves, and what the user is told when one cannot."""

import pickle

import pytest
import torch

from kernel_loader import KernelLoader, NoKernelError
from tests.dispatch.toys import our_warnings, raising, toy

X = torch.ones(2)
BREAKAGES = {
    "import": {"load": raising(ImportError("undefined symbol: at_something"))},
    "probe": {"is_hardware_available": raising(OSError("undefined symbol: at_something"))},
}


def test_highest_priority_serves_and_ties_go_by_name():
    toy("toy_low", priority=1)
    toy("toy_b", priority=5)
    toy("toy_a", priority=5)
    kernel = KernelLoader().load("toy")
    assert kernel(X) == kernel.select(X) == "toy_a"


def test_the_best_loads_at_once_and_the_others_when_a_call_needs_them():
    best = toy("toy_best", priority=2, dtypes=("float32",))
    spare = toy("toy_spare")
    kernel = KernelLoader().load("toy")
    assert (best.loads, spare.loads) == (1, 0)
    assert [kernel(X), kernel(X)] == ["toy_best"] * 2
    assert (best.loads, spare.loads) == (1, 0)
    assert [kernel(X.double()), kernel(X.half()), kernel(X)] == ["toy_spare"] * 2 + ["toy_best"]
    assert (best.loads, spare.loads) == (1, 1)


@pytest.mark.parametrize(
    ("limit", "refused", "reason"),
    [
        ({"devices": ("cpu",)}, X.to("meta"), "device is meta, needs cpu"),
        ({"dtypes": ("float32",)}, X.half(), "dtype is float16, needs float32"),
        ({"features": ()}, X.clone().requires_grad_(), "does not support backward"),
    ],
)
def test_dispatch_is_per_call(limit, refused, reason):
    toy("toy_limited", priority=2, **limit)
    toy("toy_general")
    kernel = KernelLoader().load("toy")
    assert [kernel(X), kernel(refused), kernel(X)] == ["toy_limited", "toy_general", "toy_limited"]
    assert reason in kernel.explain(refused)
    with pytest.raises(NoKernelError, match=reason):
        KernelLoader().load("toy_limited")(refused)


def test_select_and_explain_do_not_run_the_kernel():
    toy("toy_only", raising(AssertionError("ran")))
    kernel = KernelLoader().load("toy")
    assert kernel.select(X) == "toy_only"
    assert "serves this call" in kernel.explain(X)


def test_explain_gives_who_serves_then_the_others_in_rank_order():
    toy("toy_spare", priority=1)
    toy("toy_absent", priority=4, is_hardware_available=lambda self: False)
    toy("toy_server", priority=2)
    toy("toy_half", priority=3, dtypes=("float16",))
    rows = [line.split(None, 1) for line in KernelLoader().load("toy").explain(X).splitlines()[1:]]
    assert rows == [
        ["toy_server", "serves this call"],
        ["toy_half", "dtype is float32, needs float16"],
        ["toy_spare", "could serve"],
        ["no", "hardware here for toy_absent"],
    ]


def test_one_that_ranks_itself_lower_still_serves_by_name():
    toy("toy_modest", priority=9, _priority_for=lambda self, call, machine: 0)
    toy("toy_other")
    assert KernelLoader().load("toy")(X) == "toy_other"
    assert KernelLoader().load("toy_modest")(X) == "toy_modest"


def test_by_name_has_the_ops_signature_and_checks(qkv):
    by_op, by_name = (KernelLoader().load(n) for n in ("flash_attention", "flash_attention_sdpa"))
    assert type(by_name) is type(by_op)
    assert by_name.__signature__ == by_op.__signature__
    assert by_name.select(*qkv) == "flash_attention_sdpa"
    with pytest.raises(ValueError, match="k has head size"):
        by_name(qkv[0], qkv[1][..., :4], qkv[2])


@pytest.mark.parametrize(
    "members",
    [
        {"is_hardware_available": lambda self: False},
        {"assert_hardware_compatible": raising(AssertionError("needs a newer driver"))},
    ],
)
def test_an_absent_one_is_passed_over_quietly_even_when_strict(members):
    absent = toy("toy_absent", priority=2, **members)
    toy("toy_spare")
    assert KernelLoader(strict=True).load("toy")(X) == "toy_spare"
    with pytest.raises(NoKernelError, match=r"toy_absent +(its hardware|needs a newer driver)"):
        KernelLoader().load("toy_absent")
    assert absent.loads == 0


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_one_warns_once_with_the_cause_and_the_next_serves(breakage):
    toy("toy_broken", priority=2, **BREAKAGES[breakage])
    toy("toy_spare")
    with our_warnings() as warned:
        for _ in range(2):
            kernel = KernelLoader().load("toy")
            assert kernel(X) == kernel(X.double()) == "toy_spare"
    (warning,) = warned
    assert all(part in str(warning.message) for part in ("toy_broken", "toy_spare", "at_something"))
    assert warning.filename == __file__
    assert "at_something" in kernel.explain(X)


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_one_raises_when_strict_or_named_on_every_attempt(breakage):
    toy("toy_broken", priority=2, **BREAKAGES[breakage])
    toy("toy_spare")
    for _ in range(2):
        with pytest.raises(NoKernelError, match="at_something"):
            KernelLoader(strict=True).load("toy")
        with pytest.raises(NoKernelError, match="at_something"):
            KernelLoader().load("toy_broken")


def test_a_broken_fallback_matters_only_once_a_call_reaches_it():
    toy("toy_best", priority=3, dtypes=("float32",))
    toy("toy_broken", priority=2, **BREAKAGES["import"])
    toy("toy_spare")
    kernel = KernelLoader(strict=True).load("toy")
    assert kernel(X) == "toy_best"
    for _ in range(2):
        with pytest.raises(NoKernelError, match="toy_broken is broken"):
            kernel(X.double())


@pytest.mark.parametrize("loaded", [None, 3])
def test_loading_something_that_cannot_be_called_is_broken(loaded):
    toy("toy_hollow", priority=2, load=lambda self: loaded)
    toy("toy_spare")
    with pytest.warns(UserWarning, match=r"load\(\) returned"):
        assert KernelLoader().load("toy")(X) == "toy_spare"


@pytest.mark.parametrize("kind", [RuntimeError, NotImplementedError, TypeError, NoKernelError])
def test_an_error_in_a_running_kernel_is_never_swallowed(kind):
    error = kind("out of range")
    toy("toy_failing", raising(error), priority=2)
    spare = toy("toy_spare")
    with pytest.raises(kind) as caught:
        KernelLoader().load("toy")(X)
    assert caught.value is error
    assert spare.loads == 0


def test_an_interrupted_load_is_not_remembered_as_a_failure():
    outcomes = [raising(KeyboardInterrupt()), lambda: lambda x: "loaded"]
    toy("toy_first", priority=2, dtypes=("float16",))
    toy("toy_slow", load=lambda self: outcomes.pop(0)())
    kernel = KernelLoader().load("toy")
    with pytest.raises(KeyboardInterrupt):
        kernel(X)
    assert kernel(X) == "loaded"


def test_when_nothing_serves_the_error_gives_every_reason():
    toy("toy_half", priority=5, dtypes=("float16",))
    toy("toy_absent", is_hardware_available=lambda self: False)
    toy("toy_broken", **BREAKAGES["import"])
    toy("toy_off")
    with pytest.raises(RuntimeError) as caught:
        KernelLoader(disable=["toy_off"]).load("toy")(X)
    error = caught.value
    assert isinstance(error, NoKernelError)
    expected = {"half": "float16", "absent": "hardware", "broken": "symbol", "off": "disabled"}
    assert len(error.reasons) == len(expected)
    for name, word in expected.items():
        assert word in error.reasons[f"toy_{name}"][0]
        assert f"toy_{name}" in str(error)
    restored = pickle.loads(pickle.dumps(error))  # as when it leaves a worker process
    assert (str(restored), restored.reasons) == (str(error), error.reasons)


def test_landing_on_the_reference_unasked_warns_once_with_the_reasons(qkv):
    doubles = [x.double() for x in qkv]
    with our_warnings() as warned:
        for causal in (False, True):
            kernel = KernelLoader(disable=["*_sdpa"]).load("flash_attention")
            kernel(*doubles, causal=causal)
    assert kernel.select(*doubles) == "flash_attention_reference"
    (warning,) = warned
    assert "square of the length" in str(warning.message)
    assert "flash_attention_sdpa" in str(warning.message)


def test_asking_for_the_reference_is_quiet(qkv):
    named = KernelLoader().load("flash_attention_reference")
    preferred = KernelLoader(prefer=["*_reference"]).load("flash_attention")
    assert torch.equal(named(*qkv), preferred(*qkv))


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("flash_atention", "did you mean flash_attention"),
        ("FLASH_ATTENTION", "did you mean flash_attention"),
        ("flash_attention_spda", "flash_attention_sdpa"),
        ("zzz", "the ops are .*flash_attention"),
        ("", "the ops are"),
    ],
)
def test_an_unknown_name_suggests_the_nearest(name, hint):
    with pytest.raises(ValueError, match=hint):
        KernelLoader().load(name)


@pytest.mark.parametrize("name", [None, 3, b"flash_attention", ["flash_attention"]])
def test_a_name_must_be_a_string(name):
    with pytest.raises(TypeError, match="ext_name"):
        KernelLoader().load(name)
