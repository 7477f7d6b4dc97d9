"""An op that updates a state in place: the caller's tensor gets the update, or the call raises."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch.testing import assert_close

from kernel_loader import KernelLoader, NoKernelError, Op
from kernel_loader.extensions.core.writes import _may_overlap
from kernel_loader.testing import Case
from tests.extensions.runtime.declared import backend, load

X = torch.linspace(-2, 2, 16).view(2, 8)
BOTH = ["accumulate_mine", "accumulate_reference"]


def accumulate(x: Tensor, state: Tensor, gain: float = 1.0) -> Tensor:
    state.add_((gain * x.sum(0)).to(state.dtype))
    return x * 2


def tokens(name, count, **options):
    return Case(name, lambda draw: {"x": draw(count, 8), "state": draw(8), **options})


def declare(forward=accumulate, cases=None, facts=None, dtypes=None, **settings):
    mine = backend("accumulate_mine", SimpleNamespace(forward=forward), dtypes=dtypes)
    op = Op("accumulate", [mine], **settings)
    op.reference(accumulate)
    op.check(lambda: facts)
    op.outputs("out", writes=["state"])(lambda x: torch.empty_like(x))
    op.samples(cases or [tokens("one", 1)])
    return KernelLoader.register_extension(op)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    ("rule", "dtype"),
    [("promote", torch.bfloat16), ("lower", torch.float32), ("float32", torch.bfloat16)],
)
def test_autocast_never_gives_the_update_to_a_copy(rule, dtype, name):
    declare(autocast=rule)
    kernel, state, want = load(name), torch.ones(8, dtype=dtype), torch.ones(8, dtype=dtype)
    for _ in range(2):  # the second call follows a plan
        with torch.autocast("cpu", torch.bfloat16):
            out = kernel(X, state)
        assert_close([out, state], [accumulate(X, want), want], rtol=0, atol=0)


def test_autocast_still_casts_the_others_beside_a_state_that_suits_it():
    declare(autocast="lower")
    state = torch.zeros(8, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert load("accumulate")(X, state).dtype == torch.bfloat16
    assert_close(state, X.bfloat16().sum(0))


def test_steps_may_write_an_argument_under_another_name():
    def allocate(x: Tensor, total: Tensor, gain: float):
        return torch.empty_like(x)

    op = declare(lambda x, total, gain: accumulate(x, total, gain), autocast="lower")
    op.outputs("out", writes=["total"])(allocate)
    op.steps(lambda kernels, x, state, gain: kernels.forward(x, state, gain)[0])
    with torch.autocast("cpu", torch.bfloat16):
        load("accumulate_mine")(X, state := torch.zeros(8))
    assert_close(state, X.sum(0))


def test_a_compiled_program_updates_the_state_under_autocast():
    declare(autocast="lower")
    kernel, state = load("accumulate_mine"), torch.zeros(16)[::2]
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        torch.compile(lambda x, s: kernel(x, s), backend="eager", fullgraph=True, dynamic=True)(
            X, state
        )
    assert_close(state, X.sum(0))


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda memory: memory[:1].expand(8), "state is an expanded view"),
        (lambda memory: memory.unfold(0, 8, 4), "state may overlap itself"),
    ],
)
def test_a_state_that_overlaps_itself_is_refused_unchanged(view, message, name):
    declare(facts=Op.Facts(growth=Op.Growth({"state": 0}, 1, 64)))
    kernel, memory = load(name), torch.zeros(12)
    kernel(X, view(memory).clone(memory_format=torch.contiguous_format))  # leaves a plan
    with pytest.raises(ValueError, match=message):
        kernel(X, view(memory))
    assert not memory.any()


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=3))
def test_no_overlap_is_missed(dims):
    offsets = torch.arange(128).as_strided(*zip(*dims, strict=True))
    assert _may_overlap(offsets) or offsets.unique().numel() == offsets.numel()


@settings(derandomize=True, deadline=None, database=None)
@given(st.permutations(range(3)), st.tuples(*[st.slices(5)] * 3))
def test_any_slice_of_a_permutation_may_be_written(order, slices):
    forwards = tuple(slice(s.start, s.stop, abs(s.step or 1)) for s in slices)
    assert not _may_overlap(torch.empty(5, 5, 5).permute(order)[forwards])


def test_a_view_of_the_state_must_not_be_a_copy():
    declare(facts=Op.Facts(views={"state": lambda state: state.reshape(-1)}))
    kernel, state = load("accumulate"), torch.zeros(4, 2)
    with pytest.raises(ValueError, match=r"state has strides \(1, 2\).*update a copy"):
        kernel(X, state.t())
    kernel(X, state)
    assert_close(state.flatten(), X.sum(0))


def test_a_backend_gets_no_state_of_a_dtype_that_it_does_not_list():
    declare(dtypes=("float32",))
    kernel, state = load("accumulate"), torch.zeros(8, dtype=torch.int8)
    assert kernel.select(X, state.float()) == "accumulate_mine"
    assert kernel.select(X, state) == "accumulate_reference"
    assert "dtype is int8, needs float32" in kernel.explain(X, state)


def test_explain_says_that_writing_rules_out_a_gradient():
    declare()
    said = load("accumulate").explain(X.clone().requires_grad_(), torch.zeros(8))
    assert "`writes` names state, which rules out a gradient" in said


@pytest.mark.parametrize("options", [{}, {"gain": 0.5}])
def test_the_first_use_check_tries_every_small_sample_and_names_the_failure(options):
    def keeps_one_token(x, state, gain):
        accumulate(x[-1:], state, gain)
        return x * 2

    declare(keeps_one_token, [tokens("one", 1), tokens("five", 5, **options)])
    message = r"state is off by .* sample 'five' in float32.*kernel-loader verify accumulate_mine"
    with pytest.raises(NoKernelError, match=message):
        load("accumulate", strict=True)(X, torch.zeros(8))


def test_it_draws_no_large_sample():
    declare(cases=[tokens("one", 1), tokens("beyond any memory", 1 << 50)])
    assert load("accumulate", strict=True).select(X, torch.zeros(8)) == "accumulate_mine"
