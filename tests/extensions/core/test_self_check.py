"""The first-use check: what it catches, and that it leaves the caller's state alone."""

import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from kernel_loader import KernelLoader, NoKernelError, _Extension
from kernel_loader._dispatch import self_check
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention.reference import flash_attention as reference
from tests.support.machines import A100, machine

NAME = "flash_attention_outside"
draw = Draw(0, torch.float32)
Q, K, V = draw(1, 6, 2, 16), draw(1, 6, 2, 16), draw(1, 6, 2, 16)
MASK = torch.ones(6, 6, dtype=torch.bool).tril()


@pytest.fixture
def load(registry, monkeypatch):
    """Loads the op with this function as its best extension."""
    monkeypatch.setenv("KERNEL_LOADER_DISABLE", "*_cpu")

    def load(function, name="flash_attention", **settings):
        class Outside(_Extension):
            name, priority = NAME, 100

            def load(self):
                return function

        KernelLoader.register_extension(Outside)
        return KernelLoader(**settings).load(name)

    return load


def flipped(q, k, v, attn_mask=None, causal=False):
    return reference(q, k, v, attn_mask=None if attn_mask is None else ~attn_mask, causal=causal)


def heads_first(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def top_left(q, k, v, causal=False):
    shown = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril()
    return reference(q, k, v, attn_mask=shown)


def unscaled(q, k, v):
    return reference(q, k, v, scale=1.0)


def swallows(q, k, v, **options):
    return reference(q, k, v)


def right(q, k, v, causal=False):
    return reference(q, k, v, causal=causal)


def wrong_gradient(q, k, v):
    return reference(q, k.detach(), v)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (flipped, {"attn_mask": MASK}),
        (heads_first, {}),
        (top_left, {"causal": True}),
        (unscaled, {}),
        (wrong_gradient, {}),
        (swallows, {"causal": True}),
        (swallows, {"scale": 0.1}),
        (swallows, {"window": (2, 0)}),
        (swallows, {"softcap": 30.0}),
        (swallows, {"alibi_slopes": torch.ones(2)}),
        (swallows, {"sinks": torch.ones(2)}),
        (swallows, {"dropout_p": 0.1}),
    ],
)
def test_a_wrong_meaning_is_broken(function, options, dtype, load):
    qkv = [x.to(dtype).detach().requires_grad_(function is wrong_gradient) for x in (Q, K, V)]
    with pytest.raises(NoKernelError, match=f"{NAME} is broken(.|\n)*self-check failed"):
        load(function, strict=True)(*qkv, **options)


def test_flipped_polarity_warns_once_and_the_next_one_serves(load):
    attention = load(flipped)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for causal in (False, True, False):
            out = attention(Q, K, V, attn_mask=MASK, causal=causal)
            torch.testing.assert_close(out, reference(Q, K, V, causal=True))
    (message,) = (str(warning.message) for warning in caught)
    assert f"{NAME} is broken, so flash_attention_sdpa serves" in message
    assert attention.select(Q, K, V) == NAME


def test_it_runs_once_for_each_kind_of_call_and_without_dropout(load):
    seen = []

    def recording(q, k, v, dropout_p, causal=False):
        seen.append(dropout_p)
        return right(q, k, v, causal)

    attention = load(recording, strict=True)
    for length in (6, 300):
        attention.select(*[draw(1, length, 2, 16)] * 3, dropout_p=0.1)
        assert set(seen) == ({0.0} if length == 6 else set())
        seen.clear()
    attention.select(Q, K, V, causal=True)
    assert set(seen) == {0.0}


def test_dropout_passed_on_through_kwargs_is_accepted(load):
    attention = load(lambda *args, **options: reference(*args, **options), strict=True)
    assert attention.select(Q, K, V, dropout_p=0.1) == NAME


def test_it_can_be_switched_off(load, monkeypatch):
    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "0")
    assert load(unscaled, strict=True).select(Q, K, V) == NAME


def test_the_random_state_is_left_alone(load):
    attention = load(lambda q, k, v: right(q, k, v) + 0 * torch.rand(()), strict=True)
    before = torch.get_rng_state()
    assert attention.select(Q, K, V) == NAME
    assert torch.equal(torch.get_rng_state(), before)


def test_the_callers_choice_of_torch_kernel_does_not_fail_it(load):
    attention = load(KernelLoader().load("flash_attention_sdpa"), strict=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert attention.select(Q, K, V) == NAME
        assert not torch.backends.cuda.math_sdp_enabled()


def test_running_out_of_memory_is_not_held_against_it(load):
    errors = [torch.OutOfMemoryError("full")]

    def once_short_of_memory(q, k, v):
        if errors:
            raise errors.pop()
        return right(q, k, v)

    attention = load(once_short_of_memory, strict=True)
    with pytest.raises(torch.OutOfMemoryError):
        attention(Q, K, V)
    assert attention.select(Q, K, V) == NAME


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q):
        return self.function(q)


def within(context):
    def run(function):
        with context():
            return function(Q)

    return run


def with_float64_default(function):
    torch.set_default_dtype(torch.float64)
    try:
        return function(Q)
    finally:
        torch.set_default_dtype(torch.float32)


def checkpointed(function):
    q = Q.clone().requires_grad_()
    return torch.autograd.grad(checkpoint(function, q, use_reentrant=False).square().sum(), q)[0]


def with_fake_tensors(function):
    with FakeTensorMode() as mode:
        shape = function(mode.from_tensor(Q)).shape
    return torch.tensor(shape)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function(Q)
    return torch.tensor(counter.get_total_flops())


SURROUNDINGS = {
    "compile": lambda f: torch.compile(f, backend="eager", fullgraph=True)(Q),
    "export": lambda f: torch.export.export(Module(f), (Q,), strict=False).module()(Q),
    "make_fx": lambda f: make_fx(f, tracing_mode="fake")(Q)(Q),
    "jit_trace": lambda f: torch.jit.trace(f, Q, check_trace=False)(Q),
    "fake_tensors": with_fake_tensors,
    "flop_counter": flops,
    "grad": lambda f: torch.func.grad(lambda q: f(q).square().sum())(Q),
    "vmap": lambda f: torch.func.vmap(f)(Q[None]),
    "jvp": lambda f: torch.func.jvp(f, (Q,), (K,))[1],
    "checkpoint": checkpointed,
    "inference_mode": within(torch.inference_mode),
    "autocast": within(lambda: torch.autocast("cpu")),
    "default_device": within(lambda: torch.device("meta")),
    "default_dtype": with_float64_default,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("surrounding", SURROUNDINGS)
def test_a_first_call_anywhere_is_judged_on_real_tensors(surrounding, load):
    run = SURROUNDINGS[surrounding]
    # These tools are given torch's own code, if there is a choice.
    name = NAME if surrounding in ("flop_counter", "jvp") else "flash_attention"
    torch.compiler.reset()
    attention = load(right, name, strict=True)
    want = run(lambda q: right(q, q, q, causal=True))
    got = run(lambda q: attention(q, q, q, causal=True))
    torch.testing.assert_close(got, want.to(got.dtype), rtol=0.02, atol=0.02)
    broken = load(top_left, name, strict=True)
    with pytest.raises(Exception, match="self-check failed: output 0 is off by"):
        run(lambda q: broken(q, q, q, causal=True))


def test_an_extension_that_is_itself_compiled_is_checked_during_a_trace(load):
    torch.compiler.reset()
    attention = load(torch.compile(right, backend="eager"), strict=True)
    out = torch.compile(lambda: attention(Q, K, V), backend="eager", fullgraph=True)()
    torch.testing.assert_close(out, right(Q, K, V))


def test_it_waits_until_a_graph_capture_is_over(load, monkeypatch):
    capturing, checked = [True], []
    monkeypatch.setattr(self_check, "this_machine", lambda: machine(A100))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing[0])
    monkeypatch.setattr(self_check, "_run", lambda *args: checked.append(args[2]))
    attention = load(right)
    with FakeTensorMode():
        q = torch.empty(1, 6, 2, 16, device="cuda")
    assert attention.select(q, q, q) == NAME and not checked
    capturing[0] = False
    assert attention.select(q, q, q) == NAME and len(checked) == 1


def test_a_device_that_the_machine_lacks_is_not_checked(load):
    with FakeTensorMode():
        q = torch.empty(1, 6, 2, 16, device="cuda:63")
    assert load(right, strict=True).select(q, q, q) == NAME
    assert not self_check.is_capturing(Call("cuda", 63, "float32"))
