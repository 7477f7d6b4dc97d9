"""The optimizers' kernels in Triton's interpreter."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader, record_calls
from kernel_loader._dispatch import ops
from kernel_loader.extensions.core.checking.accuracy import copies
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.optimizers.cases import list_case, with_device_settings
from tests.support.conformance import assert_conforms, samples_of
from tests.support.device_steps import OPTIONS, Twins, assert_replays_follow, pretend_device

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, in lanes that are masked
]
MOMENTS = ("exp_avgs", "exp_avg_sqs")
ADAM = dict(step=2, lr=0.5, betas=(0.9, 0.99), eps=1e-3, weight_decay=0.1)
STEPS = {
    "adam_step": ((*MOMENTS, "max_exp_avg_sqs"), ADAM),
    "sgd_step": (("momentum_buffers",), dict(lr=0.5, momentum=0.9, nesterov=True)),
    "lamb_step": (MOMENTS, ADAM),
}
LAUNCHES = {"adam_step": 1, "sgd_step": 1, "lamb_step": 3, "grad_norm": 2}
each_op = pytest.mark.parametrize("op", LAUNCHES)


def load(op):
    return KernelLoader(strict=True).load(f"{op}_triton")


def lists_of(op, sizes, dtype, masters=False):
    states, usual = STEPS.get(op, ((), {}))
    case = list_case("any", [(size,) for size in sizes], states, masters, **usual)
    arguments = case.arguments(dtype)
    return {"grads": arguments["grads"]} if op == "grad_norm" else arguments


@pytest.fixture
def launches():
    from kernel_loader.extensions.ops.optimizers import triton

    return triton


@pytest.fixture
def short_chunks(launches, monkeypatch):
    """So that small tensors have several chunks, and their sums need several rounds."""
    monkeypatch.setattr(launches, "_STEP", {"CHUNK": 32, "BLOCK": 16})
    monkeypatch.setattr(launches, "_NORM", {"CHUNK": 32, "BLOCK": 16})
    monkeypatch.setattr(launches, "_SUMS_AT_ONCE", 2)


@pytest.mark.parametrize(
    ("op", "case"),
    [
        (op, case)
        for op in LAUNCHES
        for case in samples_of(op).cases
        if case.name not in ("many", "two_pieces")  # as below, but far longer
    ],
    ids=str,
)
def test_every_sample(op, case):
    dtype = "float16" if case.extreme else case.dtypes[len(case.name) % len(case.dtypes)]
    assert_conforms(f"{op}_triton", case.arguments(dtype), dtype)


@pytest.mark.oldest_triton
@each_op
def test_a_fixed_number_of_launches(op, launches, monkeypatch):
    grids, launch = [], launches.launch
    monkeypatch.setattr(launches, "launch", lambda *a, **k: grids.append(a[1]) or launch(*a, **k))
    chunk = (launches._NORM if op == "grad_norm" else launches._STEP)["CHUNK"]
    arguments = lists_of(op, [0, chunk + 1500, 0, 0, 17, 0], "bfloat16", masters=True)
    assert_conforms(f"{op}_triton", arguments, "bfloat16")
    assert len(grids) == LAUNCHES[op]
    assert grids[0] == (3,)


@each_op
@settings(
    max_examples=6,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(seed=st.integers(0, 999))
def test_any_sizes_alignments_and_dtypes(op, seed, short_chunks):
    draw = Draw(seed, torch.float32)

    def pick(*values):
        return values[draw.integers(0, len(values))]

    dtype = pick("float32", "bfloat16", "float16")
    sizes = [pick(0, 16, 17, 32, 49, 70) for _ in range(pick(1, 2, 3))]
    arguments, guarded = lists_of(op, sizes, dtype, dtype != "float32" and pick(0, 1)), []
    for role, tensors in arguments.items():
        if not isinstance(tensors, list):
            continue
        wanted = tensors[0].dtype
        if role == "grads" and op != "grad_norm" and pick(0, 1):
            wanted = torch.bfloat16 if dtype == "float32" else torch.float32
        for i, tensor in enumerate(tensors):
            start = pick(8, 8, 8, 9)
            memory = torch.full((start + len(tensor) + 16,), torch.nan, dtype=wanted)
            tensors[i] = memory[start : start + len(tensor)].copy_(tensor)
            guarded.append((memory, start + 16))
    assert_conforms(f"{op}_triton", arguments, dtype)
    assert all(memory.isnan().sum() == guards for memory, guards in guarded)


@pytest.mark.parametrize("betas", [(0.0, 0.0), (0.9, 0.999), (0.99, 0.999999)])
def test_corrections_on_the_device_keep_their_digits(betas):
    counts = [0, 3, 4, 498, 499, 100_000]
    case = list_case("any", [(16,)] * len(counts), MOMENTS, step=1, lr=8.0, betas=betas, eps=0.0)
    arguments = case.arguments("float32")
    arguments["device_steps"] = [torch.tensor(float(count)) for count in counts]
    assert_conforms("adam_step_triton", arguments, "float32")


@pytest.mark.parametrize("op", ["adam_step", "sgd_step"])
def test_values_that_are_not_finite_spread_as_in_torch(op):
    arguments = lists_of(op, [20], "float32") | {"weight_decay": 0.0}
    weights, grads = arguments["params"][0], arguments["grads"][0]
    weights[0], grads[1] = -torch.inf, torch.nan
    want = copies(arguments)
    KernelLoader().load(f"{op}_cpu")(**want)
    load(op)(**arguments)
    assert weights[0] == -torch.inf
    assert_close(arguments["params"], want["params"], equal_nan=True)
    assert all(arguments[state][0][1].isnan() for state in STEPS[op][0])


def test_a_changed_weight_overrules_its_master_and_shared_memory_is_stepped_in_turn():
    weights, masters = torch.tensor([4.0, 1.0]).bfloat16(), torch.full((2,), 1 + 2**-12)
    load("sgd_step")([weights] * 2, [torch.ones(2)] * 2, masters=[masters] * 2, lr=2**-12)
    assert masters.tolist() == [4 - 2**-11, 1 - 2**-12]


def test_a_tensor_past_int32(launches, monkeypatch):
    """Only the last chunks run, so the rest of the memory is never touched."""
    from triton.runtime.interpreter import InterpreterBuilder

    launch, first = launches.launch, 2**31 // launches._STEP["CHUNK"]

    def last_chunks(kernel, grid, *arguments, **named):
        launch(kernel, (grid[0] - first,), *arguments, **named)

    def shifted(self, x, y, z):
        self.grid_idx = (first + x, y, z)

    monkeypatch.setattr(launches, "launch", last_chunks)
    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", shifted)
    weights, after = torch.empty(2**31 + 1030, dtype=torch.float16), torch.ones(3).half()
    end = weights[2**31 - 1 :].fill_(1)
    load("sgd_step")([weights, after], [weights, after], lr=0.25)
    assert end.tolist() + after.tolist() == [1] + [0.75] * 1033


@pytest.mark.oldest_triton
def test_a_captured_table_is_written_by_kernels(monkeypatch):
    from kernel_loader.extensions.ops.optimizers.triton import table

    cells = [0, 1, 16, 2**31, 2**32 + 1, 2**57 - 16] * 30
    assert table._written(cells, torch.ones(1))[: len(cells)].tolist() == cells
    monkeypatch.setattr(table, "_is_capturing", lambda on: True)
    monkeypatch.delattr(table, "_uploaded")
    case = list_case("any", [(20,), (3,)], MOMENTS, **ADAM)
    case = with_device_settings(case, ["device_steps", "device_lr", "device_grad_scale"])
    assert_conforms("adam_step_triton", case.arguments("float32"), "float32")


@pytest.mark.parametrize("kind", OPTIONS)
def test_replays_of_an_optimizer(kind, monkeypatch, request):
    pretend_device(monkeypatch)
    monkeypatch.setenv("KERNEL_LOADER_PREFER", "*_triton")
    monkeypatch.setenv("KERNEL_LOADER_STRICT", "1")
    ops.forget()
    request.addfinalizer(ops.forget)
    graph = assert_replays_follow(kind, torch.bfloat16, monkeypatch)
    ours = [args[-1] for func, args, *_ in graph.nodes if func.namespace == "kernel_loader"]
    assert ours == [f"{kind._op}_triton"]


@each_op
def test_the_first_use_check_passes_and_it_compiles_into_one_graph(op, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "1")
    kernel, arguments = load(op), lists_of(op, [20, 3], "float32")
    twins = copies(arguments)
    torch.compiler.reset()
    compiled = torch.compile(lambda: kernel(**twins), fullgraph=True, backend="aot_eager")
    assert_close((compiled(), twins), (kernel(**arguments), arguments), rtol=0, atol=0)


@pytest.mark.parametrize("kind", OPTIONS)
def test_repeated_steps_follow_new_memory(kind, monkeypatch, request):
    pretend_device(monkeypatch)
    monkeypatch.setenv("KERNEL_LOADER_PREFER", "*_triton")
    ops.forget()
    request.addfinalizer(ops.forget)
    twins, old = Twins(kind, torch.bfloat16, capturable=True), []
    with record_calls() as calls:
        for step in range(5):
            for param in twins.params:
                old += [param.data, param.grad]
                param.data, param.grad = param.data.clone(), param.grad.clone()
            if step == 4:
                twins.params[1].grad = twins.params[1].grad.t().contiguous().t()
            twins.next_gradients()
            twins.ours.step()
    assert calls.counts == {f"{kind._op}_triton": 5}
    twins.assert_agree()
