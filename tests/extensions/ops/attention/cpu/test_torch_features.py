"""Attention under torch's compiler, exporter, transforms and autocast."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from kernel_loader import KernelLoader, SeqLenInfo
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.dispatch.toys import run_python
from tests.extensions.ops.attention.cpu.random_calls import RandomCall
from tests.extensions.ops.attention.cpu.tools import assert_same, inputs, named_case, results


class OurOps(TorchDispatchMode):
    """Records the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "kernel_loader":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.fixture
def kernel():
    """The op, with its fallbacks. Compiling a function a second time is an error."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        # Preferred, because with AMX it would leave compiled bfloat16 calls to torch.
        yield KernelLoader(prefer=["*_cpu"], strict=True).load("flash_attention")


def compiled(function, graphs=None, **options):
    """Through AOTAutograd. `graphs` collects the code that was traced."""

    def backend(graph, examples):
        if graphs is not None:
            graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    return torch.compile(function, backend=backend, fullgraph=True, **options)


def is_ours(code):
    return "torch.ops.kernel_loader.flash_attention" in code


@pytest.mark.parametrize(
    ("case", "dtype"),
    [("all_options", "float32"), ("heads_first", "bfloat16"), ("packed_cross", "float16")],
)
def test_opcheck(attention, case, dtype):
    with OurOps() as seen:
        results(attention, named_case(case, dtype))
    (forward, args), (backward, saved) = seen.calls
    torch.library.opcheck(forward, args)
    torch.library.opcheck(backward, [x.detach() if torch.is_tensor(x) else x for x in saved])


@pytest.mark.parametrize("op", ["paged_attention", "kv_cache_write"])
def test_opcheck_of_the_cache_ops(op):
    arguments = getattr(RandomCall(3), op)()
    arguments = {k: x.nan_to_num() if torch.is_tensor(x) else x for k, x in arguments.items()}
    with OurOps() as seen:
        KernelLoader().load(f"{op}_cpu")(**arguments)
    ((operator, args),) = seen.calls
    torch.library.opcheck(operator, args)


@pytest.mark.parametrize("case", ["all_options", "padded_holes", "packed_cross", "no_keys"])
def test_compile_gives_the_same_bits(kernel, case):
    graphs, arguments = [], named_case(case)
    function = compiled(lambda **given: kernel(**given), graphs)
    assert_same(results(function, arguments), results(kernel, arguments))
    assert is_ours(graphs[-1])


def test_one_graph_serves_every_batch_and_length(kernel, draw):
    def attend(q, k, v, attn_mask):
        return kernel(q, k, v, attn_mask=attn_mask, causal=True, window=(300, 0))

    graphs = []
    function = compiled(attend, graphs, dynamic=True)
    for batch, queries, keys in [(3, 20, 27), (5, 3, 700), (2, 300, 300), (3, 2, 2)]:
        arguments = with_grad(inputs(draw, queries, keys, batch), "qkv")
        arguments["attn_mask"] = draw.bools(batch, 1, 1, keys)
        assert_same(results(function, arguments), results(attend, arguments))
    assert is_ours(graphs[-1])


def test_one_graph_serves_every_packing(kernel, draw):
    graphs = []
    function = compiled(lambda x, info: kernel(x, x, x, info, causal=True), graphs, dynamic=True)
    for lengths in ([5, 9, 30], [40, 0, 3, 7], [2, 17]):
        x, info = draw(sum(lengths), 2, 8), SeqLenInfo.from_lengths(lengths)
        assert_same(function(x, info), kernel(x, x, x, info, causal=True))
    assert is_ours(graphs[-1])
    with pytest.raises(ValueError):  # with no Python check in between, the kernel must see it
        function(x, SeqLenInfo.from_lengths([2, 18]))


def test_a_compiled_call_may_be_the_first_to_need_its_extension(kernel, draw):
    arguments = with_grad({name: x.double() for name, x in inputs(draw).items()}, "qkv")
    got = results(compiled(lambda **given: kernel(**given, causal=True)), arguments)
    torch.testing.assert_close(got, results(textbook, arguments | {"causal": True}))


@pytest.mark.slow
def test_a_compiled_call_may_be_the_first_to_need_our_kernel():
    code = """
        import torch
        from kernel_loader import KernelLoader
        from tests.dispatch.toys import toy

        toy("flash_attention_other", priority=100, dtypes=("float64",))
        attention = KernelLoader(strict=True).load("flash_attention")
        assert not hasattr(torch.ops.kernel_loader, "flash_attention")
        x = torch.randn(2, 30, 2, 8, requires_grad=True)
        attend = lambda x: attention(x, x, x, causal=True)
        out = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)(x)
        (got,), (want,) = (torch.autograd.grad(y.sum(), x) for y in (out, attend(x)))
        torch.testing.assert_close(got, want)
        print(attention.select(x, x, x))
    """
    assert run_python(code).stdout.split() == ["flash_attention_cpu"]


def test_compiled_dropout_draws_anew_and_its_backward_agrees(kernel):
    def attend(x, v):
        return kernel(x, x, v, dropout_p=0.5), kernel(x, x, v, dropout_p=0.5)

    function = compiled(attend)
    x, v = torch.zeros(1, 32, 1, 8), torch.eye(32).view(1, 32, 1, 32).requires_grad_()
    (first, second), (again, _) = function(x, v), function(x, v)
    assert not torch.equal(first, second) and not torch.equal(first, again)
    (dv,) = torch.autograd.grad(first, v, v.detach())
    torch.testing.assert_close(dv[0, :, 0], first[0, :, 0].T)


def decode_step(draw):
    write, paged = (
        KernelLoader().load(f"{op}_cpu") for op in ("kv_cache_write", "paged_attention")
    )

    def step(q, k, v, k_cache, v_cache, slots, table, lengths):
        write(k * 2, v, k_cache, v_cache, slots)
        return paged(q, k_cache, v_cache, table, lengths) + 1

    floats = draw(2, 1, 4, 8), draw(2, 2, 8), draw(2, 2, 8), draw(4, 4, 2, 8), draw(4, 4, 2, 8)
    return step, [*floats, *map(torch.tensor, ([5, 10], [[0, 1], [2, 3]], [6, 3]))]


def assert_same_step(function, step, tensors):
    copies = [x.clone() for x in tensors]
    assert_same([function(*tensors), *tensors], [step(*copies), *copies])


def test_a_compiled_decode_step_writes_the_cache_then_reads_it(draw):
    step, tensors = decode_step(draw)
    assert_same_step(compiled(step, dynamic=True), step, tensors)


@pytest.mark.slow
def test_inductor(kernel, draw):
    def block(x, bias):
        q, k, v = (2 * x).unbind(2)
        out, lse = kernel(q, k, v, attn_mask=bias, causal=True, return_lse=True)
        return out.transpose(1, 2) * lse[..., None]

    function = torch.compile(block, fullgraph=True, dynamic=True)
    for length in (40, 7):
        arguments = {"x": draw(2, length, 3, 4, 8), "bias": draw(4, length, length)}
        arguments = with_grad(arguments, ["x", "bias"])
        got, want = results(function, arguments), results(block, arguments)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    step, tensors = decode_step(draw)
    assert_same_step(torch.compile(step, fullgraph=True), step, tensors)


class Attend(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, q, k, v):
        return self.kernel(q, k, v, causal=True, softcap=9.0, return_lse=True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("wants_grad", ["", "qkv"])
def test_an_exported_program_gives_the_same_gradients(kernel, draw, strict, wants_grad):
    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    example = tuple(with_grad(inputs(draw), wants_grad).values())
    shapes = ({1: queries}, {1: keys}, {1: keys})
    program = torch.export.export(Attend(kernel), example, dynamic_shapes=shapes, strict=strict)
    assert is_ours(program.graph_module.code)
    arguments = with_grad(inputs(draw, 5, 300), "qkv")
    exported = results(lambda q, k, v: program.module()(q, k, v), arguments)
    torch.testing.assert_close(exported, results(Attend(kernel), arguments))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_keeps_the_kernel(kernel, draw):
    traced = torch.jit.trace(Attend(kernel), tuple(inputs(draw).values()))
    arguments = {name: x + 1 for name, x in inputs(draw).items()}
    assert_same(traced(*arguments.values()), Attend(kernel)(**arguments))


def test_inference_mode(attention, draw):
    arguments = inputs(draw)
    want = attention(**arguments)
    with torch.inference_mode():
        made_inside = {name: x.clone() for name, x in arguments.items()}
        assert_same(attention(**made_inside), want)
        step, tensors = decode_step(draw)
        assert_same_step(step, step, tensors)
    assert_same(attention(**made_inside), want)


@pytest.mark.parametrize("case", ["all_options", "odd_head", "padded_right", "packed"])
def test_meta_tensors_give_the_shapes(kernel, case):
    arguments = named_case(case)
    on_meta = {k: x.to("meta") if torch.is_tensor(x) else x for k, x in arguments.items()}
    got, want = (
        found if isinstance(found, tuple) else (found,)
        for found in (kernel(**on_meta), kernel(**arguments))
    )
    assert [(x.shape, x.dtype, x.is_meta) for x in got] == [(x.shape, x.dtype, True) for x in want]


def test_another_default_device_or_dtype_changes_nothing(attention):
    def run():
        torch.manual_seed(0)
        return results(attention, arguments)

    arguments = named_case("padded_holes") | {"dropout_p": 0.5}
    with torch.random.fork_rng(devices=[]):
        want = run()
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("meta"):
                got = run()
        finally:
            torch.set_default_dtype(torch.float32)
    assert_same(got, want)


def test_changing_a_saved_tensor_before_backward_is_an_error(attention, draw):
    arguments = with_grad(inputs(draw), "q")
    out = attention(**arguments)
    arguments["k"].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_cache_write_is_seen_by_autograd(draw):
    cache, weight = draw(2, 2, 1, 4), draw(4).requires_grad_()
    loss = (cache * weight).sum()
    new = draw(1, 1, 4)
    KernelLoader().load("kv_cache_write_cpu")(new, new, cache, cache.clone(), torch.tensor([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_derivative_names_an_extension_that_has_one(attention, draw):
    def second(function, x):
        (first,) = torch.autograd.grad(function(x, x, x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum() + x.sum(), x)

    x = draw(1, 5, 2, 4).requires_grad_()
    with pytest.raises(RuntimeError, match="flash_attention_reference"):
        second(attention, x)
    reference = KernelLoader().load("flash_attention_reference")
    torch.testing.assert_close(second(reference, x), second(textbook, x))


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def with_batch(function, x):
    return torch.vmap(function)(torch.stack([x, x.cos()]))


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "vmap": with_batch,
    "per_sample_grad": lambda f, x: with_batch(torch.func.grad(f), x),
    "grad_of_vmap": lambda f, x: torch.func.grad(lambda x: with_batch(f, x).sum())(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "forward_ad": tangent,
}


@pytest.mark.filterwarnings("ignore:kernel-loader", "ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_function_transforms_give_the_right_answer(kernel, draw, transform):
    def plain(q, k, v):
        weights = torch.einsum("bihd,bjhd->bhij", q, k).mul(0.5).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, v)

    x, v = draw(2, 5, 2, 4), draw(2, 5, 2, 4)
    got, want = (
        TRANSFORMS[transform](lambda x, f=f: f(x, x.sin(), v).square().mean(), x)
        for f in (kernel, plain)
    )
    torch.testing.assert_close(got, want)


def test_the_flop_counter_does_not_disturb_it(attention, draw):
    arguments = with_grad(inputs(draw), "qkv")
    with FlopCounterMode(display=False):
        got = results(attention, arguments)
    assert_same(got, results(attention, arguments))


BACKENDS = [f"flash_attention_{backend}" for backend in ("cpu", "sdpa", "reference")]


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_autocast_casts_the_inputs_and_nothing_inside(draw, name, low):
    kernel = KernelLoader().load(name)
    arguments = inputs(draw) | {"attn_mask": draw(27).to(low).float()}
    arguments = with_grad(arguments | {"v": arguments["v"].half()}, "qkv")

    def by_hand(q, k, v, attn_mask):
        return kernel(q.to(low), k.to(low), v.to(low), attn_mask=attn_mask)

    with torch.autocast("cpu", low):
        got = results(torch.autocast("cpu", low)(kernel), arguments)
        assert scaled_dot_product_attention(*[arguments["q"]] * 3).dtype == got[0].dtype
    assert [x.dtype for x in got] == [low, torch.float32, torch.float32, torch.float16]
    assert_same(got[0], by_hand(**arguments))
    outside = results(torch.autocast("cpu", low)(kernel), arguments)  # backward as torch advises
    assert_same(outside, results(by_hand, arguments))


def test_autocast_leaves_float64_and_the_lse_alone(kernel, draw):
    arguments = inputs(draw)
    with torch.autocast("cpu"):
        assert kernel(**arguments, return_lse=True)[1].dtype == torch.float32
        assert kernel(*(x.double() for x in arguments.values())).dtype == torch.float64


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_autocast_goes_by_the_tensors_own_device_type(kernel, draw):
    arguments = inputs(draw)
    torch.set_autocast_enabled("cuda", True)
    try:
        assert mismatches(kernel, textbook, arguments, "float32") == []
    finally:
        torch.set_autocast_enabled("cuda", False)
    with torch.autocast("cpu"):  # meta has no autocast
        assert kernel(*(x.to("meta") for x in arguments.values())).dtype == torch.float32


def test_autocast_inside_a_compiled_function(kernel, draw):
    def attend(**given):
        with torch.autocast("cpu"):
            return kernel(**given)

    arguments = with_grad(inputs(draw), "qkv")
    got = results(compiled(attend), arguments)
    assert got[0].dtype == torch.bfloat16
    assert_same(got, results(attend, arguments))
