"""An op from another package gets all that a built-in one gets."""

import json
from types import SimpleNamespace
from typing import Literal

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from kernel_loader import KernelLoader, NoKernelError, Op, _Extension
from kernel_loader._cli import main
from kernel_loader._dispatch.tuning import store
from kernel_loader.testing import Case, conformance_test
from tests.dispatch.toys import our_warnings, toy
from tests.extensions.runtime.declared import CASES, backend, declare, formula, load

X = torch.linspace(-2, 2, 16).view(2, 8)


def leaf(x=X):
    return x.clone().requires_grad_()


def zeros(x, y, alpha, out):
    out.zero_()


def test_launches_serve_with_their_gradient():
    op = declare()
    kernel, x, y = load(strict=True), leaf(X.t()), leaf(X.t().cos())
    assert kernel.select(x, y, 3) == "square_mine"
    launched = op.runs["forward"]
    out = kernel(x, y, 3)
    assert op.runs["forward"] == launched + 1 and out.is_contiguous()
    assert_close(out, 3 * x * x + y)
    assert_close(torch.autograd.grad(out.mul_(2).sum(), [x, y]), (12 * x, 2 + 0 * y))


def test_without_a_backward_launch_the_reference_takes_gradients():
    declare(backward=None)
    assert (load().select(X), load().select(leaf())) == ("square_mine", "square_reference")


def test_a_gradient_that_the_launch_leaves_out_is_an_error():
    only_x = lambda grad_out, x, alpha, grad_x: grad_x.copy_(2 * alpha * x * grad_out)  # noqa: E731
    declare(backward=only_x, cases=[Case("all", CASES[1].make, ["x"])])
    with pytest.raises(RuntimeError, match="no gradient for y"):
        load()(leaf(), leaf(), 0.5).sum().backward()


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        (([1.0],), {}, TypeError, "x must be a tensor, not list"),
        ((X, 2.0), {}, TypeError, "y must be a tensor, not float"),
        ((X,), {"alpha": "big"}, TypeError, "alpha must be a number, not str"),
        ((X, X.to("meta")), {}, ValueError, "y is on meta, but x is on cpu"),
        ((X.to_sparse(),), {}, TypeError, "x is a sparse_coo tensor"),
        ((X, X[0]), {}, ValueError, r"y has shape \(8,\)"),
        ((), {}, TypeError, "missing a required argument: 'x'"),
        ((X,), {"beta": 1}, TypeError, "unexpected keyword argument 'beta'"),
        ((X,), {"x": X}, TypeError, "multiple values for argument 'x'"),
        ((X, X, 1.0, 2.0), {}, TypeError, "too many positional"),
    ],
)
def test_bad_arguments_reach_no_backend(args, kwargs, error, message):
    op = declare()
    with pytest.raises(error, match=message):
        load()(*args, **kwargs)
    assert not op.runs["forward"]


def test_limits_are_judged_on_every_tensor_and_on_the_checks_facts():
    declare(widths=range(8, 65, 8))
    kernel = load()
    assert kernel.select(X, X) == "square_mine"
    assert kernel.select(X, X.double()) == kernel.select(y=X, x=X.half()) == "square_reference"
    assert "width is 5, needs 8 to 64 in steps of 8" in kernel.explain(X[:, :5])


def test_an_undeclared_op_is_judged_on_every_tensor_too():
    toy("toy_narrow", priority=2, dtypes=("float32",), devices=("cpu",))
    toy("toy_any")
    kernel = load("toy")
    assert kernel(X, alpha=X, ids=X.long()) == kernel([X, X]) == "toy_narrow"
    refused = [kernel(alpha=X, x=X.double()), kernel(x=X.double(), alpha=X), kernel(X.long(), X)]
    refused += [kernel(X, X.to("meta")), kernel([X.to("meta")]), kernel(X, {"a": [X.half()]})]
    assert set(refused) == {"toy_any"}


def test_if_all_refuse_an_undeclared_op_its_first_tensor_decides():
    toy("toy_narrow", dtypes=("float32",), devices=("cpu",))
    assert load("toy")(X, X.double(), X.to("meta")) == load("toy")([X.half()][0].float())
    with pytest.raises(NoKernelError, match="float64"):
        load("toy")(X.double(), X)


@pytest.mark.parametrize("cases", [CASES, CASES[:1], []], ids=["alike", "unlike", "no_samples"])
@pytest.mark.parametrize("kind", ["launch", "callable", "ignores_alpha", "gradient"])
def test_a_wrong_backend_never_serves(kind, cases):
    wrong = {
        "launch": lambda: declare(forward=zeros, cases=cases),
        "callable": lambda: declare(backend("square_mine", lambda x, **_: 0 * x), cases=cases),
        "ignores_alpha": lambda: declare(
            forward=lambda x, y, alpha, out: out.copy_(formula(x, y)), cases=cases
        ),
        "gradient": lambda: declare(
            backward=lambda grad_out, grad_x, grad_y: (grad_x.zero_(), grad_y.zero_()), cases=cases
        ),
    }
    wrong[kind]()
    x = leaf()
    with our_warnings() as warned:
        out = load()(x, X, 0.5)
    assert_close([out, *torch.autograd.grad(out.sum(), x)], [formula(X, X, 0.5), X])
    assert ["self-check" in str(warning.message) for warning in warned] == [True]


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x, y, out: None, "does not take alpha"),
        (lambda x, y, alpha, beta, out: None, "takes 'beta', which is none of x, y, alpha, out"),
    ],
)
def test_a_launch_must_fit_its_op_by_name(launch, message):
    declare(backend("square_mine", SimpleNamespace(forward=launch)))
    with pytest.raises(NoKernelError, match=message):
        load("square_mine")


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [("promote", torch.float32), ("lower", torch.bfloat16), ("float32", torch.float32)],
)
def test_autocast_casts_once_for_all_backends(rule, dtype):
    declare(settings={"autocast": rule}, dtypes=None)
    x, y = leaf(X.bfloat16()), X if rule != "float32" else X.bfloat16()
    for name in ("square_mine", "square_reference"):
        kernel = load(name)
        with torch.autocast("cpu", torch.bfloat16):
            outs = [kernel(x, y) for _ in range(2)]
        assert_close(outs, [formula(x.to(dtype), y.to(dtype))] * 2, rtol=0, atol=0)
        assert torch.autograd.grad(outs[1].sum(), x)[0].dtype == torch.bfloat16


def test_the_reference_runs_with_autocast_off():
    op = KernelLoader.register_extension(Op("product"))
    op.reference(lambda x: x @ x.t())
    with torch.autocast("cpu", torch.bfloat16):
        assert load("product")(X).dtype == torch.float32


def test_it_compiles_and_exports_through_its_launches():
    op, kernel = declare(), load()

    class Model(torch.nn.Module):
        def forward(self, x):
            return kernel(x, x.sin(), 0.5)

    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend="aot_eager")
    for run in (compiled, torch.export.export(Model(), (X,)).module()):
        x = leaf()
        run(x)
        launched, out = op.runs["forward"], run(x)
        assert op.runs["forward"] == launched + 1
        assert_close(torch.autograd.grad(out.sum(), x)[0], X + X.cos())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_program_cannot_give_a_launch_what_the_op_refuses():
    declare()
    kernel = load()
    traced = torch.jit.trace(lambda x, y: kernel(x, y), (X, X + 1))
    assert_close(traced(X[:1], X[1:]), formula(X[:1], X[1:]))
    for y, message in ((X[:1], "y has shape"), (X.double(), "dtype is float64")):
        with pytest.raises(RuntimeError, match=message):
            traced(X, y)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.jvp(f, (X,), (X.cos(),)),
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(X),
        lambda f: torch.func.hessian(lambda x: f(x).sin().sum())(X),
        lambda f: torch.func.functionalize(f)(X),
        lambda f: torch.autograd.functional.jacobian(f, X, vectorize=True),
        lambda f: torch.autograd.functional.hessian(lambda x: f(x).sin().sum(), X),
    ],
    ids=["jvp", "per_sample", "hessian", "functionalize", "batched_gradients", "second"],
)
def test_transforms_agree_with_the_formula(transform):
    declare()
    kernel = load()
    assert_close(transform(lambda x: kernel(x, x)), transform(lambda x: formula(x, x)))


def test_several_outputs_internal_ones_and_a_literal():
    def split(x: Tensor, mode: Literal["plain", "twice"] = "plain"):
        return x.exp() * (1 + (mode == "twice")), x.sum(-1)

    def forward(x, mode):
        return *split(x, mode), split(x, mode)[0].clone()

    def backward(grad_big, grad_total, kept):
        return grad_big * kept + grad_total[..., None]

    launches = SimpleNamespace(forward=forward, backward=backward)
    op = KernelLoader.register_extension(Op("split", [backend("split_mine", launches)]))
    op.reference(split)
    op.outputs("big", "total", internal=["kept"])(lambda x: (x + 0, x.sum(-1), x + 0))
    kernel = load("split", strict=True)
    for used in (0, 1):
        x = leaf()
        assert kernel.select(x, "twice") == "split_mine"
        got, want = (torch.autograd.grad(f(x, "twice")[used].sum(), x) for f in (kernel, split))
        assert_close(got, want)
    with pytest.raises(ValueError, match="mode is 'thrice'; it must be 'plain' or 'twice'"):
        kernel(X, "thrice")


def test_declaring_it_again_replaces_it_and_its_backends():
    declare()
    earlier = load()
    declare(backend("square_other", formula))
    assert (earlier.select(X), load().select(X)) == ("square_mine", "square_other")
    assert "square_mine" not in load().explain(X)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Op("no name"), ValueError, "identifier"),
        (lambda: Op("a", [formula]), TypeError, "subclasses of _Extension"),
        (lambda: Op("a", autocast="half"), ValueError, "autocast is 'half'"),
        (lambda: Op("a").outputs(formula), TypeError, "names of the outputs"),
        (lambda: KernelLoader.register_extension(Op("rms_norm")), ValueError, "built in"),
        (lambda: load(KernelLoader.register_extension(Op("a")).name), TypeError, "no reference"),
    ],
)
def test_a_bad_declaration_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_verify_bench_and_tune_take_it(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "tuning_folder", lambda: str(tmp_path))
    declare()
    assert main(["verify", "square", "--json"]) == 0
    mine, reference = json.loads(capsys.readouterr().out)["results"]
    assert (mine["passed"], mine["refused"], reference["passed"]) == (4, 8, 12)

    quick = ["square", "--dtype", "float32", "--seconds", "0"]
    assert main(["bench", *quick, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["served_by"], *row["rivals"]) for row in rows] == [("square_mine", "eager")] * 4
    assert main(["tune", *quick]) == 0
    assert {m.op for m in store.find().tuning.measurements} == {"square"}

    declare(forward=zeros)
    assert main(["verify", "square"]) == 1


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"forward": zeros}, pytest.fail.Exception),
        ({"dtypes": ("float64",)}, pytest.fail.Exception),
        ({"cases": []}, pytest.fail.Exception),
        ({"is_available": lambda self: False}, pytest.skip.Exception),
    ],
)
def test_the_conformance_test_passes_only_what_it_has_checked(changes, outcome, registry):
    conformance_test(declare())(registry.find("square_mine"))
    with pytest.raises(outcome):
        conformance_test(declare(**changes))(registry.find("square_mine"))


def test_a_first_call_with_a_bad_index_does_not_count_against_the_backend():
    def pick(x: Tensor, ids: Tensor):
        return x[ids]

    op = KernelLoader.register_extension(Op("pick", [backend("pick_mine", pick)]))
    op.reference(pick)
    with pytest.raises(IndexError):
        load("pick")(X, torch.tensor([2]))
    assert load("pick").select(X, torch.tensor([1])) == "pick_mine"


def test_a_random_op_never_takes_its_gradient_from_the_reference():
    def jitter(x: Tensor, noise: float = 0.0):
        return x * (1 + noise * torch.rand_like(x))

    launches = SimpleNamespace(forward=jitter, backward=lambda grad_out, x, out: grad_out * out / x)
    op = KernelLoader.register_extension(Op("jitter", [backend("jitter_mine", launches)]))
    op.reference(jitter)
    op.outputs("out")(lambda x: torch.empty_like(x))
    op.samples(CASES[:1], random={"noise": 1.0})
    x = leaf()
    out = load("jitter_mine")(x, 1.0)
    assert_close(torch.autograd.grad(out.sum(), x, create_graph=True)[0], out / x)


@pytest.mark.parametrize("features", [None, ("backward",)])
def test_an_op_with_no_declaration_never_drops_a_tangent_in_silence(features):
    def loaded(name, function):
        members = dict(name=f"{name}_own", op=name, features=features, load=lambda _: function)
        KernelLoader.register_extension(type("Own", (_Extension,), members))
        return KernelLoader().load(name)

    assert_close(torch.func.jvp(loaded("plain", torch.square), (X,), (X,))[1], 2 * X * X)
    with pytest.raises(RuntimeError, match="opaque_own does not support forward-mode AD"):
        torch.func.jvp(loaded("opaque", lambda x: x.detach().square()), (X,), (X,))
