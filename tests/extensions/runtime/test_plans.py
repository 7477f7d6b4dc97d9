"""A call is checked once for each layout, and a plan never serves a call that differs."""

import contextlib
import logging
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader, record_calls
from kernel_loader._dispatch import plans as _plans
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.extensions.runtime.declared import declare, formula, load

X = torch.linspace(-2, 2, 16).view(2, 8)


@contextlib.contextmanager
def full_checks(kernel):
    """Collects the calls that no plan served."""
    seen, slow_way = [], kernel._call_and_plan
    kernel._call_and_plan = lambda *given: seen.append(given) or slow_way(*given)
    yield seen
    del kernel._call_and_plan


@pytest.mark.parametrize("name", ["square_mine", "square_reference"])
@pytest.mark.parametrize("wants_grad", [False, True])
def test_a_layout_is_checked_once(name, wants_grad):
    op, kernel = declare(), load(name)
    kernel(X.clone().requires_grad_(wants_grad), alpha=0.5)
    checks = op.runs["check"]
    for step in range(3):
        x = (X + step).requires_grad_(wants_grad)
        out = kernel(x, alpha=0.5)
        assert_close(out, formula(x, alpha=0.5))
        assert out.requires_grad == wants_grad
    assert op.runs["check"] == checks


TENSORS = {
    "plain": lambda: X + 1,
    "transposed": lambda: X.t().contiguous().t(),
    "other_shape": lambda: X[:1] + 1,
    "double": lambda: X.double(),
    "half": lambda: X.bfloat16(),
    "leaf": lambda: X.clone().requires_grad_(),
    "parameter": lambda: torch.nn.Parameter(X.clone()),
    "negated": lambda: torch._neg_view(X),
    "sparse": lambda: X.to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([*X]),
    "meta": lambda: X.to("meta"),
    "none": lambda: None,
    "number": lambda: 1.0,
}
MODES = {
    "plain": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "bfloat16": lambda: torch.autocast("cpu", torch.bfloat16),
    "float16": lambda: torch.autocast("cpu", torch.float16),
    "dual": torch.autograd.forward_ad.dual_level,
}
CALLS = st.tuples(
    st.sampled_from(["plain"] * 4 + [*TENSORS][:-2]),
    st.sampled_from(["plain", "same", *TENSORS]),
    st.sampled_from([1.0, 1, True, 0.0, -0.0, 2.0, None, torch.tensor(2.0), torch.tensor(3.0)]),
    st.sampled_from(["plain", *MODES]),
)


def outcome(kernel, x, y, alpha, mode):
    x = TENSORS[x]()
    y = x if y == "same" else TENSORS[y]()
    try:
        with MODES[mode]():
            out = kernel(x, y, alpha)
    except (TypeError, ValueError) as error:
        return repr(error)
    values = None if out.is_meta else repr(out.tolist())
    return values, out.dtype, out.shape, out.requires_grad, type(out.grad_fn).__name__


def test_a_nested_tensor_is_refused_after_a_plan():
    declare()
    kernel = load()
    for pair in ((X, "nested"), ("nested", X)):
        kernel(X, X + 1)
        with pytest.raises(TypeError, match="nested"):
            kernel(*(each if each is X else TENSORS[each]() for each in pair))


def test_earlier_calls_never_change_an_answer():
    declare(settings={"autocast": "lower"})
    planned, fresh = load(), load()

    @settings(derandomize=True, deadline=None, max_examples=150, database=None)
    @given(CALLS, st.integers(0, 3), CALLS)
    def check(first, part, other):
        for call in (first, first, (*first[:part], other[part], *first[part + 1 :])):
            fresh._plans.clear()
            assert outcome(planned, *call) == outcome(fresh, *call)

    check()
    assert planned._plans


def test_plans_are_bounded_and_hold_no_tensor(monkeypatch):
    monkeypatch.setattr(_plans, "MOST_PLANS", 20)
    kernel = KernelLoader().load("rms_norm")
    for rows in range(1, 60):
        kernel(torch.ones(rows, 4), eps=rows / 100)
        kernel(X, eps=rows / 100)
    plans = [plan for found in kernel._plans.values() for plan in found]
    assert 0 < len(plans) <= 20
    assert not any(torch.is_tensor(c.cell_contents) for plan in plans for c in plan.__closure__)


def test_without_torchs_guards_each_call_is_checked(monkeypatch):
    monkeypatch.setattr("kernel_loader._dispatch.guard.TensorGuards", None)
    kernel = KernelLoader().load("rms_norm")
    with full_checks(kernel) as seen:
        assert_close(kernel(X), kernel(X))
    assert len(seen) == 2


@pytest.mark.parametrize("mask", [None, "row", "broadcast"])
def test_a_growing_cache_needs_no_new_plan_and_is_still_checked(mask):
    kernel, draw = KernelLoader().load("flash_attention_cpu"), Draw(0, torch.float32)
    q = draw(1, 1, 4, 8)

    def arguments(keys):
        k, v = (draw(1, 2, keys, 8).transpose(1, 2) for _ in "kv")
        masks = {None: None, "row": draw(keys), "broadcast": draw(1, 4, 1, 1)}
        return {"q": q, "k": k, "v": v, "attn_mask": masks[mask]}

    with full_checks(kernel) as seen:
        for keys in (*range(2, 8), *range(254, 260), 1, 0):
            given = arguments(keys)
            exact = {name: x if x is None else x.double() for name, x in given.items()}
            assert_close(kernel(**given), textbook(**exact).float())
    assert [given[1]["k"].shape[1] for given in seen] == [2, 257, 1, 0]
    with pytest.raises(ValueError, match="v has batch size, length and heads"):
        kernel(**arguments(5) | {"v": arguments(6)["v"]})
    if mask == "row":
        with pytest.raises(ValueError, match="attn_mask has shape"):
            kernel(**arguments(5) | {"attn_mask": draw(4)})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_index_values_are_checked_on_a_planned_call(backend):
    kernel = KernelLoader().load(f"cross_entropy_{backend}")
    kernel(X, torch.tensor([0, 7]))
    with full_checks(kernel) as seen, pytest.raises(ValueError, match="target holds 8"):
        kernel(X, torch.tensor([0, 8]))
    assert not seen


def test_the_profiler_sees_a_planned_call():
    kernel = KernelLoader().load("rms_norm_cpu")
    kernel(X)
    with torch.profiler.profile() as profile:
        kernel(X)
    assert "kernel_loader::rms_norm" in {event.name for event in profile.events()}


def test_record_calls_counts_on_every_thread_and_gives_reasons():
    declare()
    kernel = load()
    kernel(X)
    with record_calls() as outer:
        kernel(X)
        with record_calls() as inner:
            thread = threading.Thread(target=lambda: [kernel(X.double()) for _ in range(2)])
            thread.start(), thread.join()
        kernel.select(X), kernel.explain(X)
    kernel(X)
    assert outer.counts == {"square_mine": 1, "square_reference": 2}
    assert inner.counts == {"square_reference": 2}
    assert str(outer).splitlines() == [
        "square_reference  2 calls",
        "                  not square_mine: dtype is float64, needs float32",
        "square_mine       1 call",
    ]
    with full_checks(kernel) as seen:
        kernel(X)
    assert not seen


def test_record_calls_leaves_out_backends_of_other_devices():
    kernel = KernelLoader().load("rms_norm")
    with record_calls() as calls:
        kernel(X.double())
    assert "not rms_norm_cpu: dtype is float64" in str(calls) and "npu" not in str(calls)


def test_the_logger_tells_each_new_decision_once(caplog):
    declare()
    kernel = load()
    with caplog.at_level(logging.INFO, "kernel_loader"):
        for x in (X, X, X[:1], X.double(), X.double()):
            kernel(x)
    assert [record.getMessage() for record in caplog.records] == [
        "square_mine serves square (float32 cpu, size small)",
        "square_reference serves square (float64 cpu, size small); "
        "not square_mine: dtype is float64, needs float32",
    ]


def test_explain_leads_with_what_serves_and_gathers_absent_hardware():
    lines = KernelLoader().load("rms_norm").explain(X.double()).splitlines()
    assert lines[1].split() == ["rms_norm_reference", "serves", "this", "call"]
    assert lines[2].split()[0] == "rms_norm_cpu"
    assert lines[3:] == ["  no hardware here for rms_norm_npu, rms_norm_triton"]
