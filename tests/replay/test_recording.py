"""What is replayed of hand-written modules, and what must not be."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kernel_loader import KernelLoader, describe, patch, record_calls, unpatch
from kernel_loader._replay import replay
from kernel_loader._replay.snapshot import REPLAY
from tests.support.replaying import CALLS_TO_LEARN, counting_replays, twins

EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}
OUTSIDE = torch.ones(16)


@pytest.fixture(autouse=True)
def _without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Around(nn.Module):
    """Any function between two layers."""

    def __init__(self, function, dtype=torch.float32):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16, dtype=dtype), nn.LayerNorm(16, dtype=dtype)
        self.register_buffer("table", torch.randn(9, 16, dtype=dtype))
        self.function, self.count = function, 0

    def forward(self, x):
        return self.function(self, self.second(self.first(x)))


def compared(ours, plain, calls=CALLS_TO_LEARN + 3, make=lambda: torch.randn(2, 3, 16)):
    """The programs that ran, in calls that each equal the eager one."""
    with counting_replays() as ran:
        for _ in range(calls):
            x, state = make(), torch.get_rng_state()
            want = plain(x.clone())
            torch.set_rng_state(state)
            assert_close(ours(x.clone()), want, **EXACT)
    return ran


def written_in_parts(m, x):
    out = torch.empty_like(x)
    out[:, :1], out[:, 1:] = x[:, 2:] * 3, x[:, :2]
    return out.add_(m.table[0]).mul_(x)


NATIVE = {
    "broadcast": lambda m, x: (x + m.table[:3]) * x[..., :1] - x[:1] / m.table[4],
    "numbers": lambda m, x: x * 0.3 * 7,
    "transposed": lambda m, x: (x.mT.contiguous(), x.permute(2, 0, 1) + x.permute(2, 0, 1)),
    "casts": lambda m, x: (x.half().float(), x.bfloat16(), x.float() + x.half()),
    "cat": lambda m, x: torch.cat([x[..., 8:], x[..., :0], x[..., ::2]], -1),
    "in_place": written_in_parts,
    "attention": lambda m, x: F.scaled_dot_product_attention(x[None], x[None], x[None]),
    "overlap": lambda m, x: x[:, :2].copy_(x[:, 1:].clone()) + x[:, 1:],
    "structure": lambda m, x: {"a": [x[0], None, 3], "b": (x,)},
}
WITH_TORCH = {
    "functions": lambda m, x: m.second(x.softmax(-1).cumsum(1) + x.sort()[0]).tanh(),
    "constants": lambda m, x: torch.tensor([1.0, 2.0, 3.0]).add_(x[0, :, 0]),
    "lookup": lambda m, x: F.embedding(x.argmax(-1) % 9, m.table) + x.argmin(-1, True).float(),
    "bits": lambda m, x: (x.float().view(torch.int32) >> 3).view(torch.float32),
    "five_dims": lambda m, x: x.view(2, 3, 2, 4, 2).permute(4, 3, 2, 1, 0).contiguous(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*NATIVE, *WITH_TORCH])
def test_a_replay_has_the_bits_of_the_eager_call(name, dtype):
    models = twins(Around((NATIVE | WITH_TORCH)[name], dtype), replay=True)
    with torch.inference_mode(dtype is torch.bfloat16), torch.no_grad():
        ran = compared(*models, make=lambda: torch.randn(2, 3, 16, dtype=dtype))
    assert len(ran) == 4
    assert ((ran[0].native_calls, ran[0].torch_calls) == (1, 0)) == (name in NATIVE)


def test_large_steps_are_the_same_on_any_number_of_threads():
    ours, plain = twins(Around(lambda m, x: m.first(x * x + x)), replay=True)
    threads = torch.get_num_threads()
    try:
        for count in (2, 1, 5):
            torch.set_num_threads(count)
            assert compared(ours, plain, CALLS_TO_LEARN, lambda: torch.randn(9000, 16))
    finally:
        torch.set_num_threads(threads)


def counted(m, x):
    m.count += 1
    return x * m.count


def hidden_write(m, x):
    out = torch.empty_like(x)
    with torch._C.DisableTorchFunction():
        np.copyto(out.numpy(), x.numpy())
    return out


OBSTACLES = {
    "draws random numbers": lambda m, x: F.dropout(x, 0.5),
    "writes to one of its own tensors": lambda m, x: x + m.table.add_(1)[0],
    "writes to one": lambda m, x: (
        F.batch_norm(x[0], m.table[0], m.table[1], training=True) + m.table[0]
    ),
    "its own attributes": counted,
    "with tolist": lambda m, x: x * x[0, 0].tolist()[0],
    "with numpy": lambda m, x: x * float(x.numpy().sum()),
    "reads a tensor's values": lambda m, x: x * torch.Tensor([x[0, 0, 0]]),
    "with tensor": lambda m, x: x * torch.tensor([x[0, 0, 0]]),
    "neither an input nor its own": lambda m, x: x + OUTSIDE,
    "returns one of its own": lambda m, x: (x, m.table),
    "differ from call to call": lambda m, x: x * x.sum().item() * x[0, 0, 0].item(),
    "no recorded step writes": hidden_write,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_a_recording_cannot_hold_runs_eagerly_and_is_told(reason):
    ours, plain = twins(Around(OBSTACLES[reason]), replay=True)
    assert not compared(ours, plain, 20)
    assert reason in describe(ours).splitlines()[-1]


def test_an_input_that_is_written_or_extended_stays_so():
    class Changing(nn.Sequential):
        def forward(self, x, seen=None):
            out = self[0](x)
            return out + x.add_(1) if seen is None else seen.append(out)

    model, x = patch(Changing(nn.Linear(4, 4)), replay=True), torch.zeros(4)
    for step in range(12):
        model(x), model(x, seen := [])
        assert x[0] == step + 1 and len(seen) == 1


@pytest.mark.parametrize(
    "branching",
    [
        lambda m, x: x * 2 if x[0, 0, 0] > 0 else x.tanh(),
        lambda m, x: x[x[:, 0, 0] > 0] + 1,
    ],
)
def test_each_branch_on_a_value_gets_its_own_program(branching):
    assert len({*compared(*twins(Around(branching), replay=True), 60)}) >= 2


def test_a_bad_input_raises_what_the_eager_call_does():
    model = patch(nn.Sequential(nn.Embedding(5, 8), nn.LayerNorm(8)))
    assert compared(model, model, make=lambda: torch.randint(5, (3,)))
    for index in (5, -1):
        with pytest.raises(IndexError):
            model(torch.tensor([0, index, 1]))


def test_only_known_code_is_replayed_unless_asked():
    own = Around(NATIVE["numbers"])
    assert not compared(*twins(own))
    assert "replay=True" in describe(patch(own))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    ours, plain = twins(encoder.eval())
    ran = compared(ours, plain)
    assert {(each.native_calls, each.torch_calls) for each in ran} == {(1, 0)}, describe(ours)
    assert "replayed, for 1 kind of call" in describe(ours)
    with pytest.raises(TypeError, match="replay must be True, False or None"):
        patch(encoder, replay="yes")


def test_an_op_with_python_of_its_own_runs_between_native_calls():
    softmax = KernelLoader().load("scaled_masked_softmax_cpu")
    ran = compared(*twins(Around(lambda m, x: softmax(x[None], scale=0.5)), replay=True))
    assert (ran[0].native_calls, ran[0].torch_calls) == (1, 1)


@pytest.mark.parametrize(
    "watching",
    [record_calls, torch.profiler.profile, torch.enable_grad, lambda: torch.device("cpu")],
)
def test_a_watched_call_runs_eagerly(watching):
    models = twins(Around(NATIVE["numbers"]), replay=True)
    assert compared(*models)
    with watching():
        assert not compared(*models, 1)


def test_results_are_never_overwritten_and_inputs_may_lie_anywhere():
    ours, plain = twins(Around(NATIVE["broadcast"]), replay=True)
    inputs = torch.randn(12, 2, 3, 16)
    with counting_replays() as ran:
        results = [ours(x) for x in inputs]
    assert len(ran) == 8
    assert_close(results, [plain(x) for x in inputs], **EXACT)


def test_memory_is_bounded_under_endless_shapes(monkeypatch):
    monkeypatch.setattr(replay, "MOST_SHAPES", 12)
    monkeypatch.setattr(replay, "MOST_BYTES", 30_000)
    ours, plain = twins(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    for rows in range(1, 30):
        assert compared(ours, plain, CALLS_TO_LEARN, lambda rows=rows: torch.randn(rows, 4))
    state = vars(ours)[REPLAY]
    assert len(state._known[1]) <= 12
    assert 0 < sum(program.nbytes for program in state.programs(ours)) <= 30_000


def test_recording_stops_when_its_allowance_is_spent(monkeypatch):
    monkeypatch.setattr(replay, "ALLOWANCE", 0.0)
    assert not compared(*twins(nn.Sequential(nn.Linear(16, 4))), 20)


def test_copies_replay_by_themselves_and_a_model_is_freed_at_once():
    ours, plain = twins(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)))
    assert compared(ours, plain)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert not compared(other, plain, 1) and compared(other, plain)
    assert not compared(unpatch(other), other) and type(other) is nn.Sequential
    weight = weakref.ref(ours[0].weight)
    gc.collect(), gc.disable()
    try:
        del ours
        assert weight() is None
    finally:
        gc.enable()
