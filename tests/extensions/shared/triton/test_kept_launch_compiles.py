"""A launch that is kept must start what Triton itself would: the same kernel on the same values."""

import contextlib
import random
from unittest import mock

import pytest
import torch

from kernel_loader import KernelLoader, QuantizedWeight
from kernel_loader._dispatch import ops
from kernel_loader.extensions.runtime import kept
from kernel_loader.extensions.shared.blocks.weight import empty_packed
from tests.extensions.shared.triton.hollow import HollowGpu

pytestmark = [pytest.mark.slow, pytest.mark.oldest_triton]


@pytest.fixture
def gpu(monkeypatch, request):
    monkeypatch.setattr(kept, "CALLS_BEFORE_KEEPING", 1)
    yield HollowGpu(monkeypatch, getattr(request, "param", "cuda"))
    ops.forget()


def load(op):
    return KernelLoader(strict=True).load(f"{op}_triton")


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def placed(value, given):
    """Each address as the index of the tensor that it lies in, and how far in."""
    if isinstance(value, tuple):
        return tuple(placed(item, given) for item in value)
    address = value.data_ptr() if torch.is_tensor(value) else value
    if type(address) is not int or address < 2**20:
        return value
    for place, tensor in enumerate(given):
        if (
            0
            <= (offset := address - tensor.untyped_storage().data_ptr())
            < max(tensor.untyped_storage().nbytes(), 1)
        ):
            return place, offset
    return "scratch"


def started(gpu, kernel, args, options):
    gpu.starts.clear()
    results = kernel(*args, **options)
    results = results if isinstance(results, tuple) else (results,)
    given = [x for x in (*args, *options.values(), *results) if torch.is_tensor(x)]
    starts = [(s.kernel, s.grid, s.stream, placed(s.arguments, given)) for s in gpu.starts]
    return starts, [(x.shape, x.stride(), x.dtype) for x in results]


def as_triton_would(gpu, op, args, options):
    with mock.patch.object(kept, "CALLS_BEFORE_KEEPING", 1000):
        expected = started(gpu, load(op), args, options)
    assert gpu.starts and not any(start.is_direct for start in gpu.starts)
    return expected


def blocks():
    packed = empty_packed("q4_0", 40, 64, "cpu", in_planes=True)
    return QuantizedWeight._of(packed, "q4_0", 40, 64)


def tables():
    return [half(1, 3, 64)[..., :32] for _ in range(2)]


def paged():
    table, lengths = torch.zeros(2, 4, dtype=torch.int32), torch.ones(2, dtype=torch.int32)
    return half(2, 1, 4, 64), half(8, 16, 2, 64), half(8, 16, 2, 64), table, lengths


CALLS = {
    "silu_and_mul": lambda: (half(3, 256).chunk(2, -1), {}),
    "add_rms_norm": lambda: ((half(3, 64), half(3, 64), half(64)), {}),
    "layer_norm": lambda: ((half(2, 20000), half(20000), None), {}),  # two kernels
    "rotary_embedding": lambda: ((half(2, 4, 3, 64).transpose(1, 2), *tables()), {}),
    "flash_attention": lambda: (
        (half(2, 40, 4, 64), half(2, 40, 2, 64), half(2, 40, 2, 64)),
        {"attn_mask": torch.ones(2, 1, 1, 40, dtype=torch.bool), "sinks": torch.ones(4)},
    ),
    "fused_linear": lambda: ((half(3, 64), [half(16, 64), half(8, 64)]), {"norm": "rms"}),
    "quantized_linear": lambda: ((half(1, 64), blocks(), half(40)), {}),
    "paged_attention": lambda: (paged(), {"check_indices": False}),
}


@pytest.mark.parametrize("op", CALLS)
def test_a_repeated_call_starts_the_same_directly(gpu, op):
    kernel = load(op)
    for gpu.stream in range(4):
        args, options = CALLS[op]()
        assert as_triton_would(gpu, op, args, options) == started(gpu, kernel, args, options)
    assert all(start.is_direct for start in gpu.starts)


def test_whatever_changes_between_calls_gets_its_own_kernel(gpu):
    draw, kernel, direct = random.Random(0), load("rms_norm"), 0
    for _ in range(300):
        dtype, rows = draw.choice([torch.bfloat16, torch.float16]), draw.choice([1, 16])
        start, step = draw.choice([0, 0, 1, 8]), draw.choice([64, 65])
        x = torch.empty(2000, dtype=dtype).as_strided((rows, 64), (step, 1), start)
        weight = draw.choice([None, torch.empty(80, dtype=dtype)[draw.choice([0, 0, 4]) :][:64]])
        args = x, weight, draw.choice([1e-6, 1.0])
        assert as_triton_would(gpu, "rms_norm", args, {}) == started(gpu, kernel, args, {})
        direct += gpu.starts[0].is_direct
    assert 100 < direct < 250


def is_direct_at_last(gpu, kernel, *args):
    for _ in range(3):
        kernel(*args)
    return gpu.starts[-1].is_direct


def test_a_tensor_that_was_given_twice_may_come_apart(gpu):
    kernel, x, args = load("silu_and_mul"), half(2, 64), (half(2, 64), half(2, 64))
    assert not is_direct_at_last(gpu, kernel, x, x)
    assert as_triton_would(gpu, "silu_and_mul", args, {}) == started(gpu, kernel, args, {})


def test_a_call_that_also_runs_an_operator_is_not_kept(gpu):
    assert not is_direct_at_last(gpu, load("rms_norm"), half(2, 64), half(128)[::2])  # a copy


def test_a_call_that_would_wait_is_not_kept_from_a_capture(gpu, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
        assert not is_direct_at_last(gpu, load("rms_norm"), half(2, 64))


@pytest.mark.parametrize("change", ["device", "launch_enter_hook", "launch_exit_hook"])
def test_triton_launches_on_another_device_or_for_a_profiler(gpu, monkeypatch, change):
    import triton

    kernel, x = load("rms_norm"), half(2, 64)
    assert is_direct_at_last(gpu, kernel, x)
    with contextlib.ExitStack() as undo:
        if change == "device":
            gpu.device = object()
        elif (chain := getattr(triton.knobs.runtime, change)) is None:
            monkeypatch.setattr(triton.knobs.runtime, change, print)
        else:
            chain.add(print)
            undo.callback(chain.remove, print)
        assert not is_direct_at_last(gpu, kernel, x)


def test_an_unknown_triton_launches_as_usual(gpu, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.99.0")
    assert not is_direct_at_last(gpu, load("rms_norm"), half(2, 64))


@pytest.mark.parametrize("gpu", ["hip"], indirect=True)
def test_amds_backend_launches_as_usual(gpu):
    assert not is_direct_at_last(gpu, load("rms_norm"), half(2, 64))
