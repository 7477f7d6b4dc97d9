"""Which calls `override_sdpa` reaches."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.checkpoint import checkpoint

from kernel_loader import KernelLoader, override_sdpa, scaled_dot_product_attention
from tests.support.dropins import OURS, assert_near, assert_same_gradients


@pytest.fixture
def q():
    return torch.randn(2, 3, 5, 8, requires_grad=True)


def test_serves_inside_the_block_only(served, q):
    with pytest.raises(KeyError), override_sdpa():
        got = torch_sdpa(query=q, key=q, value=q, is_causal=True)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch_sdpa, q, q, q).result()
        raise KeyError
    assert_near(got, torch_sdpa(q, q, q, is_causal=True))
    assert [call.extension for call in served] == [OURS]


def test_nested_blocks_and_fallbacks_do_not_recurse(served, q):
    wide = q.double()
    with override_sdpa(), override_sdpa(KernelLoader(prefer="*_sdpa")):
        results = torch_sdpa(q, q, q), scaled_dot_product_attention(wide, wide, wide)
    assert [call.extension for call in served] == ["flash_attention_sdpa"]
    assert_near(*results)


@pytest.mark.parametrize("training", [False, True])
def test_reaches_torchs_own_layers(served, training):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[6], [4]])
    with torch.set_grad_enabled(training):
        want = layer.train(training)(x, src_key_padding_mask=padding)
        with override_sdpa():
            got = layer(x, src_key_padding_mask=padding)
            _, weights = layer.self_attn(x, x, x)  # asks for weights, so calls no SDPA
    assert [call.extension for call in served] == [OURS]
    assert weights.shape == (2, 6, 6)
    assert_near(got, want)
    if training:
        assert_same_gradients(got, want, list(layer.parameters()))


class OwnCheckpoint(torch.autograd.Function):
    """As DeepSpeed's and Megatron's."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.state = function, x.detach(), torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            out = ctx.function(ctx.x.requires_grad_())
        out.backward(gradient)
        return None, ctx.x.grad


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "not reentrant": functools.partial(checkpoint, use_reentrant=False),
    "another library's": OwnCheckpoint.apply,
}


def dropping(x):
    return torch_sdpa(x, x, x, dropout_p=0.5)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("inner", [None, *CHECKPOINTS])
@pytest.mark.parametrize("outer", CHECKPOINTS)
@pytest.mark.parametrize("block", ["forward", "backward", "both", "part of the function"])
def test_a_checkpoint_is_recomputed_by_the_same_kernel(served, q, block, outer, inner):
    def around(*parts):
        return override_sdpa() if block in parts else contextlib.nullcontext()

    def step(outer, inner):
        def function(x):
            with around("part of the function"):
                x = CHECKPOINTS[inner](dropping, x) if inner else dropping(x)
            return dropping(x)

        torch.manual_seed(1)
        q.grad = None
        with around("forward", "both"):
            out = CHECKPOINTS[outer](function, q) if outer else function(q)
        with around("backward", "both"):
            out.square().sum().backward()
        return q.grad

    want, calls = step(None, None), len(served)
    assert calls == {"backward": 0, "part of the function": 1}.get(block, 2)
    assert_near(step(outer, inner), want)
    assert len(served) >= 3 * calls and served.names <= {OURS}


@pytest.mark.slow
def test_a_compiled_function_is_recomputed_by_the_same_kernel(q):
    compiled = torch.compile(dropping, fullgraph=True, backend="eager")
    with override_sdpa():
        torch.manual_seed(1)
        (want,) = torch.autograd.grad(compiled(q).square().sum(), q)
        torch.manual_seed(1)
        out = checkpoint(compiled, q, use_reentrant=True)
    out.square().sum().backward()
    assert_near(q.grad, want)


def test_a_function_that_hides_its_context_stays_with_torch(served, q):
    class Hidden(torch.autograd.Function):
        forward = staticmethod(dropping)
        setup_context = staticmethod(lambda *_: None)

    with override_sdpa():
        Hidden.apply(q)
    assert not served


def test_a_compiled_function_holds_our_kernel(q):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(lambda x: torch_sdpa(x, x, x) * 2, fullgraph=True, backend=backend)
    with override_sdpa():
        got = compiled(q)
    assert "kernel_loader" in graphs[0]
    assert_near(got, torch_sdpa(q, q, q) * 2)


def test_the_loader_must_be_one():
    with pytest.raises(TypeError, match="loader must be a KernelLoader"):
        override_sdpa("flash_attention_cpu")
