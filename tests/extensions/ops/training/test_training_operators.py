"""What all training ops promise: tracing, autocast, and the same bits on any number of threads."""

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import KernelLoader
from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import Case
from kernel_loader.extensions.ops.experts.samples import mixing, routing
from kernel_loader.extensions.ops.losses.samples import loss
from kernel_loader.extensions.ops.optimizers.samples import step_case
from kernel_loader.extensions.shared.products.host import onednn_problem
from kernel_loader.op_builder.isa import architecture
from tests.support.conformance import samples_of

SAMPLES = {
    "cross_entropy": ("smoothed_sum", "shifted"),
    "linear": ("strided",),
    "linear_cross_entropy": ("smoothed_sum", "each_token"),
    "moe_dispatch": ("top_2", "capacity"),
    "moe_combine": ("top_2",),
    "adam_step": ("amsgrad",),
    "sgd_step": ("transposed",),
    "lamb_step": ("plain",),
    "grad_norm": ("gaps",),
}
EVERY_SAMPLE = [(op, name) for op, names in SAMPLES.items() for name in names]
FIRST_SAMPLES = [(op, names[0]) for op, names in SAMPLES.items()]


def fast_kernel(op):
    if op == "linear" and (architecture() != "x86_64" or onednn_problem()):
        pytest.skip("no oneDNN for this CPU")
    return KernelLoader(strict=True).load("linear_onednn" if op == "linear" else f"{op}_cpu")


def sample(op, name):
    return next(case for case in samples_of(op).cases if case.name == name)


def outcome(function, case, dtype="float32"):
    """Outputs, gradients, and the arguments afterwards."""
    arguments = with_grad(case.arguments(dtype), case.grad)
    returned = function(**arguments)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    if case.grad:
        outputs[0].float().sin().sum().backward()
    return outputs, tensors, [tensor.grad for tensor in tensors]


@pytest.mark.parametrize(("op", "name"), EVERY_SAMPLE)
def test_compiles_into_one_graph(op, name):
    kernel = fast_kernel(op)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda **arguments: kernel(**arguments), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(outcome(compiled, sample(op, name)), outcome(kernel, sample(op, name)))


@pytest.mark.parametrize(("op", "name"), FIRST_SAMPLES)
def test_reference_compiles_into_one_graph(op, name):
    kernel = KernelLoader().load(f"{op}_reference")
    torch.compiler.reset()
    compiled = torch.compile(lambda **given: kernel(**given), fullgraph=True, backend="eager")
    assert_close(outcome(compiled, sample(op, name)), outcome(kernel, sample(op, name)))


class OperatorCalls(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "kernel_loader":
            self.seen.setdefault(operator, args)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("op", "name"), EVERY_SAMPLE)
def test_operators_pass_opcheck(op, name):
    kernel = fast_kernel(op)
    with OperatorCalls() as calls:
        outcome(kernel, sample(op, name))
    assert calls.seen
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    for operator, args in calls.seen.items():
        if "backward" in operator.name():
            args = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        assert set(torch.library.opcheck(operator, tuple(args), test_utils=checks).values()) == {
            "SUCCESS"
        }


@pytest.mark.parametrize(("op", "name"), [s for s in FIRST_SAMPLES if "linear" not in s[0]])
def test_autocast_changes_nothing(op, name, backend):
    kernel = KernelLoader().load(f"{op}_{backend}")
    with torch.autocast("cpu", torch.float16):
        got = outcome(kernel, sample(op, name), "bfloat16")
    assert_close(got, outcome(kernel, sample(op, name), "bfloat16"), rtol=0, atol=0)


@pytest.mark.parametrize("op", ["linear", "linear_cross_entropy"])
def test_autocast_lowers_a_projection(op):
    kernel, case = fast_kernel(op), sample(op, SAMPLES[op][0])
    with torch.autocast("cpu", torch.bfloat16):
        outputs, _, grads = outcome(kernel, case)
    want, _, want_grads = outcome(kernel, case, "bfloat16")
    assert_close(outputs, want, rtol=0, atol=0)
    assert_close(grads, [None if grad is None else grad.float() for grad in want_grads])


MOMENTS = ("exp_avgs", "exp_avg_sqs")
ADAM = dict(step=2, lr=0.1, betas=(0.9, 0.99), eps=1e-6)
LARGE = {
    "cross_entropy": loss("large", (90,), 1500, ignored=0.2, label_smoothing=0.1),
    "moe_dispatch": routing("large", 300, 200, 3, 5, capacity=150),
    "moe_combine": mixing("large", 300, 200, 3, 250),
    "adam_step": step_case("large", (200_003,), MOMENTS, **ADAM),
    "lamb_step": step_case("large", (200_003,), MOMENTS, **ADAM),
    "sgd_step": step_case("large", (200_003,), ("momentum_buffers",), lr=0.1, momentum=0.9),
    "grad_norm": Case("large", lambda draw: dict(grads=draw(200_003))),
}


@pytest.mark.parametrize("op", LARGE)
def test_bits_do_not_depend_on_the_thread_count(op):
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(outcome(fast_kernel(op), LARGE[op]))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("op", SAMPLES)
def test_probe_has_the_options_of_its_call(op):
    """Or the self-check would pass an outside extension that ignores one."""
    bind = KernelLoader().load(f"{op}_reference")._bind
    for case in samples_of(op).cases:
        dtype = case.dtypes[0]
        call = bind(**case.arguments(dtype))[0]
        assert bind(**samples_of(op).probe(call).arguments(dtype))[0].options == call.options


@pytest.mark.parametrize("op", [op for op in SAMPLES if "entropy" in op or "moe" in op])
def test_second_derivative_follows_the_formula(op):
    def penalty_gradients(function, arguments, names):
        arguments = with_grad(arguments, names)
        leaves = [arguments[name] for name in names]
        out = function(**arguments)
        out = out[0] if isinstance(out, tuple) else out
        grads = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    for case in samples_of(op).cases:
        if case.extreme or case.name == "all_ignored":  # its mean is NaN
            continue
        arguments = case.arguments("float32")
        names = [name for name in case.grad if arguments.get(name) is not None]
        exact = arguments | {name: arguments[name].double() for name in names}
        got = penalty_gradients(fast_kernel(op), arguments, names)
        want = penalty_gradients(samples_of(op).formula, exact, names)
        for grad, truth in zip(got, want, strict=True):
            assert (grad - truth).norm() <= 1e-5 * truth.norm(), case.name
