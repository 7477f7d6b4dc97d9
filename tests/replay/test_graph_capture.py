"""Graphs of any module on the stand-in for a GPU. Whatever goes wrong, the result is right."""

import gc
import threading
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kernel_loader import SeqLenInfo, describe, patch
from kernel_loader._replay import graphs
from kernel_loader._replay.arguments import Pass
from kernel_loader._replay.replay import Replay
from kernel_loader._replay.trial import is_close
from tests.support.gpu import Stream, as_gpu


class Net(nn.Module):
    def __init__(self, between=torch.relu):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(8, 8), nn.Linear(8, 8), between

    def forward(self, x):
        hidden = self.first(x)
        return self.second(self.between(hidden)), hidden[:, 1:]


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    with as_gpu() as gpu, torch.no_grad():
        yield gpu


def assert_right(model, calls=6, rows=3):
    """The results are compared only after all the calls."""
    inputs = torch.randn(calls, rows, 8)
    found = [model(x) for x in inputs]
    assert_close(found, [Net.forward(model, x) for x in inputs])


def test_graphs_share_a_pool_in_any_order_and_overwrite_no_result(gpu):
    models = [patch(Net(), replay=True) for _ in range(2)]
    inputs = [torch.randn(1 + call % 3, 8) for call in range(42)]
    found = [models[call % 2](x) for call, x in enumerate(inputs)]
    assert_close(found, [Net.forward(models[call % 2], x) for call, x in enumerate(inputs)])
    assert (gpu.captures, len(gpu.pools), len(gpu.replays)) == (6, 1, 6 * (2 + 2))


def test_a_pool_that_lost_its_graphs_is_not_used_again(gpu):
    for _ in range(2):
        assert_right(patch(Net(), replay=True))
        gc.collect()
    assert (gpu.captures, len(gpu.pools)) == (2, 2)


def test_changed_weights_and_settings_are_followed(gpu):
    model = patch(Net(), replay=True)
    assert_right(model)
    model.first.weight.mul_(2)
    assert_right(model)
    assert gpu.captures == 1
    model.first.weight.data = torch.randn(8, 8)
    assert_right(model)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_right(model)
    assert gpu.captures == 3


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda x: x * 2 if x.sum() > -1e9 else x, "waits for the device"),
        (lambda x: x + x[x > -1e9].mean(), "waits for the device in index"),
        (lambda x: x + x.isfinite().nonzero().sum(), "waits for the device in nonzero"),
        (lambda x: x + 0 * torch.rand_like(x), "random"),
        (lambda x: x + (torch.ones(1, device="meta") + 1).numel(), "not a plain one"),
        (lambda x: x * SeqLenInfo.materialize(x.isfinite()).max_seqlen, "cannot be captured"),
        (lambda x: x * len(x.tolist()) * SeqLenInfo.materialize(x != 0).max_seqlen, "tolist"),
    ],
)
def test_what_a_graph_cannot_hold_is_never_captured(between, reason, gpu):
    assert_right(model := patch(Net(between), replay=True))
    assert not gpu.pools and reason in describe(model)


def out_of_memory(gpu):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("fail", [out_of_memory, lambda gpu: gpu.wait("a library's own wait")])
def test_a_failed_capture_leaves_all_sound(fail, gpu):
    model, gpu.on_capture = patch(Net(), replay=True), lambda func: fail(gpu)
    assert_right(model)
    assert "its capture failed" in describe(model) and not gpu.replays
    assert gpu.current_stream() is gpu.default_stream and gc.isenabled()
    assert not gpu.generator.state.is_locked
    gpu.on_capture = lambda func: gpu.require(not gpu.generator.state.is_locked, "threads draw")
    assert_right(model, 15)
    assert len(gpu.pools) == 2 and gpu.replays


@pytest.mark.parametrize("wrong", [1.02, torch.nan])
def test_a_graph_that_is_wrong_serves_no_call(wrong, gpu):
    gpu.on_replay = lambda graph: [each.mul_(wrong) for each in graph.made]
    assert_right(model := patch(Net(), replay=True), 8)
    assert "another result" in describe(model) and len(gpu.replays) == 2


def test_the_trial_allows_rounding_and_no_more():
    want = torch.tensor([1.0, -2.0, torch.inf, torch.nan]).bfloat16()
    assert is_close(want * 1.03, want, {torch.bfloat16})
    assert not is_close(want * 1.03, want, {torch.float16})
    for wrong in (want.flip(0), want.nan_to_num(), want[:3], want * 1.2):
        assert not is_close(wrong, want, {torch.bfloat16})


@pytest.mark.parametrize(("limit", "captures"), [("_SLOWEST", 1), ("_LAG_SECONDS", 0)])
def test_a_graph_that_would_be_no_faster_is_not_kept(limit, captures, gpu):
    with mock.patch.object(graphs, limit, -1e9):
        assert_right(model := patch(Net(), replay=True))
    assert "all in the kernels" in describe(model) and gpu.captures == captures


def test_time_that_graphs_save_pays_for_more_recordings(gpu):
    assert_right(model := patch(Net(), replay=True))
    replay = vars(model)["_kernel_loader_replay"]
    for shape in replay._known[1].values():
        shape.seconds = 1.0
    replay._credit = -3.0
    assert_right(model, rows=2)
    assert gpu.captures == 1
    assert_right(model, 20)
    assert_right(model, rows=2)
    assert gpu.captures == 2


def test_the_memory_of_graphs_is_bounded(gpu):
    model, gpu.memory = patch(Net(), replay=True), 32 * 4000
    for rows in (*range(10, 20), 10):
        assert_right(model, rows=rows)
        assert sum(len(pool.graphs) for pool in gpu.pools) <= 6
    assert gpu.captures == 11
    assert_right(model, rows=100)
    assert gpu.captures == 11


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the stand-in's addresses hide their end")
def test_graphs_go_with_the_weights(gpu):
    assert_right(model := patch(Net(), replay=True))
    model.double()
    assert not gpu.pools[0].graphs


def test_it_steps_aside_in_the_callers_capture_and_under_compile(gpu):
    model, x = patch(Net(), replay=True), torch.randn(3, 8)
    assert_right(model)
    before, graph = len(gpu.replays), torch.cpu.CUDAGraph()
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), Net.forward(model, x))
    gc.disable()
    with gpu.stream(Stream()):
        graph.capture_begin(gpu.graph_pool_handle(), "thread_local")
        found = model(x)
        graph.capture_end()
    gc.enable()
    assert len(gpu.replays) == before
    x.normal_()
    graph.replay()
    assert_close(found, Net.forward(model, x))


def test_a_model_on_several_devices_runs_as_usual(gpu):
    model = Net()
    model.spare = nn.Linear(2, 2, device="meta")
    assert_right(patch(model, replay=True))
    assert not gpu.pools and "several devices" in describe(model)


def test_threads_get_their_own_results(gpu):
    model, passed = patch(Net(), replay=True), []
    assert_right(model)
    gpu.on_replay = lambda graph: time.sleep(1e-3)  # lets the others in

    def work(stream):
        with torch.no_grad(), gpu.stream(stream):
            passed.append(assert_right(model, 8))

    threads = [threading.Thread(target=work, args=(s,)) for s in (None, None, Stream())]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(passed) == 3 and gpu.captures == 2


class Counting(Pass):
    """Adds its input to a state, which therefore must be written only once."""

    states = 1

    def __init__(self, model, forward, args, kwargs):
        super().__init__(lambda: forward(model, *args), args)
        self.rehearse, self.once = self.call, args[:1]


def add(model, state, x, ids):
    return nn.functional.embedding(ids, state.add_(x).cos())


def assert_written_once():
    replay, model, state, ids = Replay(True), nn.Identity(), torch.zeros(2, 4), torch.tensor([1])
    for call in range(1, 8):
        found = replay.call(model, add, (state, torch.ones(2, 4), ids), {}, Counting)
        assert_close((state, found), (torch.full((2, 4), 1.0 * call), state[1:].cos()))
    assert replay.programs(model)
    return lambda ids: replay.call(model, add, (state, torch.ones(2, 4), ids), {}, Counting), state


def test_a_state_is_written_once_by_graphs(gpu):
    assert_written_once()


@torch.no_grad()
def test_a_state_is_written_once_on_a_cpu_even_if_a_later_step_fails():
    call, state = assert_written_once()
    with pytest.raises((IndexError, ValueError, RuntimeError)):
        call(torch.tensor([2]))
    assert state.unique().tolist() == [8]
