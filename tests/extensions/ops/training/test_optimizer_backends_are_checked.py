"""`verify` and the first-use check see every result of a backend, also inside lists."""

import pytest
import torch

from kernel_loader import KernelLoader, NoKernelError, _Extension
from kernel_loader._dispatch import ops
from kernel_loader._dispatch.registry import REGISTRY
from kernel_loader._dispatch.verify import verify
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from tests.support.conformance import samples_of

OPS = ["adam_step", "sgd_step", "lamb_step", "grad_norm"]
SKIPS = {
    "all": lambda tensors: [tensor.clone() * 0 for tensor in tensors],
    "later": lambda tensors: tensors[:1],
    "first": lambda tensors: tensors[1:],
    "last": lambda tensors: tensors[:-1],
}


@pytest.fixture
def outside(monkeypatch):
    """Registers an extension that calls the op's reference after `change` on each argument."""
    monkeypatch.setattr(REGISTRY, "_registered", dict(REGISTRY._registered))

    def register(op, change):
        reference = KernelLoader().load(f"{op}_reference")

        def kernel(*lists, **options):
            options = {name: change(value) for name, value in options.items()}
            return reference(*map(change, lists), **options)

        class Outside(_Extension):
            def __init__(self):
                super().__init__(f"{op}_outside", support_aot=False, support_jit=False)

            def is_hardware_available(self):
                return True

            def assert_hardware_compatible(self):
                pass

            def load(self):
                return kernel

        return KernelLoader.register_extension(Outside)()

    yield register
    ops.forget()


def on_long_lists(change, longer_than=1):
    return lambda v: change(v) if isinstance(v, list) and len(v) > longer_than else v


def first_use(op, dtype, case="plain"):
    arguments = next(c for c in samples_of(op).cases if c.name == case).arguments(dtype)
    return KernelLoader().load(f"{op}_outside").select(**arguments)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("skip", SKIPS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_first_use_fails_a_backend_that_skips_tensors(op, skip, dtype, outside):
    outside(op, on_long_lists(SKIPS[skip]))
    with pytest.raises(NoKernelError, match=r"self-check failed: \S+( 0)? is off by"):
        first_use(op, dtype)


@pytest.mark.parametrize("op", OPS)
def test_first_use_passes_a_right_backend(op, outside):
    outside(op, lambda value: value)
    for dtype in ("float32", "bfloat16", "float16", "float64"):
        assert first_use(op, dtype) == f"{op}_outside"


@pytest.mark.parametrize(
    ("op", "change", "failing"),
    [
        *((op, on_long_lists(SKIPS["later"]), "several") for op in OPS),
        ("sgd_step", on_long_lists(SKIPS["all"]), "several"),
        ("sgd_step", on_long_lists(lambda tensors: tensors[:110], 110), "many"),
    ],
)
def test_verify_fails_a_backend_that_skips_tensors(op, change, failing, outside):
    result = verify(outside(op, change), op, torch.device("cpu"), ["float32"])
    assert result.passed
    assert any(failure.startswith(f"{failing}, float32: ") for failure in result.failures)


@pytest.mark.parametrize("op", OPS[:3])
def test_a_backend_that_rounds_float32_masters_is_caught(op, outside):
    def rounded(value):
        if isinstance(value, list):
            for tensor in value:
                tensor.copy_(tensor.bfloat16())
        return value

    outside(op, rounded)
    with pytest.raises(NoKernelError, match=r"masters\[0\] is off by"):
        first_use(op, "bfloat16", "masters")


def doubled(xs):
    return ([2 * x for x in xs],)


def wrong_gradient(xs):
    return ([2 * xs[0], xs[1] + xs[1].detach()],)


def changes_input(xs):
    outputs = doubled(xs)
    xs[1].data.zero_()
    return outputs


def changes_incoming_gradient(xs):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: grad.mul_(2))

    return ([Double.apply(x) for x in xs],)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda xs: ([2 * xs[0], 2 * xs[1] + 1],), "output 0[1] is off by"),
        (lambda xs: doubled(xs[:1]), "gave output 0[0], gradient"),
        (wrong_gradient, "gradient of xs[1] is off by"),
        (changes_input, "changed its input xs[1]"),
        (changes_incoming_gradient, "changed the gradient of its output"),
    ],
)
def test_lists_are_compared_and_differentiated(kernel, fault):
    arguments = with_grad(dict(xs=[torch.randn(20), torch.randn(3)]), ["xs"])
    assert mismatches(doubled, doubled, arguments, "float32") == []
    (found,) = mismatches(kernel, doubled, arguments, "float32")
    assert found.startswith(fault)
