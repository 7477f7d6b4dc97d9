"""Layers that call torch's SDPA in code that cannot be recorded."""

import copy
import pickle
import re
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as imported
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kernel_loader import describe, patch, unpatch
from tests.support.plain_models import CLOSE, Block, counted, randomized

X = torch.randn(2, 2, 5, 8, generator=torch.Generator().manual_seed(0))


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.during = nn.Parameter(torch.ones(8)), None

    def forward(self, x):
        if self.during:
            self.during()
        return self.attend(x.sin() * self.scale)

    def attend(self, x, dropout=0.0):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout, is_causal=True)


def helper(x):
    return imported(x, x, x)


class ByHelper(Direct):
    def forward(self, x):
        return helper(x.sin() * self.scale)


class Inline(Direct):
    def forward(self, x, shift=0.5):
        self.modes = torch.overrides.has_torch_function((x,))
        x = F.softplus(torch.sin(x + shift)) * self.scale
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


class Holds(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = imported

    def forward(self, x):
        return self.function(x.sin(), x, x)


@pytest.mark.parametrize("kind", [Direct, ByHelper, Inline, Holds])
def test_its_attention_is_ours_until_unpatch(kind):
    stock = randomized(kind())
    ours = patch(copy.deepcopy(stock))
    for each in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with counted() as calls:
            assert_close(each(X), stock(X), **CLOSE)
        assert calls == {"flash_attention": 1}
    assert re.search(f"{kind.__name__} +1 +flash_attention", describe(ours))
    with counted() as calls:
        unpatch(ours)(X)
    assert not calls and type(ours) is kind and vars(ours).keys() == vars(stock).keys()


def test_a_call_in_forward_itself_needs_no_mode_and_may_be_replaced(monkeypatch):
    layer = patch(Inline())
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, *_, **__: q * 0)
    assert not layer(X).any() and not layer.modes


def test_other_threads_and_later_calls_keep_torchs():
    def interrupt():
        (thread := threading.Thread(target=helper, args=(X,))).start()
        thread.join()
        raise KeyError

    layer = patch(Direct())
    layer.during = interrupt
    with counted() as calls:
        with pytest.raises(KeyError):
            layer(X)
        helper(X)
    assert not calls


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_repeats_the_same_dropout(inside, reentrant):
    class Checkpointed(Direct):
        def forward(self, x, wrap):
            return wrap(self.attend, x * self.scale, 0.5)

    def saving(function, *args):
        return checkpoint(function, *args, use_reentrant=reentrant)

    def gradient(outer, inner):
        torch.manual_seed(0)
        outer(layer, x := X.clone().requires_grad_(), inner).sin().sum().backward()
        return x.grad

    def plain(function, *args):
        return function(*args)

    layer = patch(Checkpointed())
    want = gradient(plain, plain)
    with counted() as calls:
        assert_close(gradient(*((plain, saving) if inside else (saving, plain))), want, **CLOSE)
    assert calls == {"flash_attention": 2}


def test_a_wrapper_from_before_the_patch_is_served_and_may_go():
    layer = Direct()
    inner = layer.forward
    layer.forward = lambda x: inner(x)
    with counted() as calls:
        patch(layer)(X)
        layer.forward = inner
        layer(X)
        del layer.forward
        layer(X)
    assert calls == {"flash_attention": 3}


@pytest.mark.slow
@pytest.mark.parametrize(("make", "x"), [(Direct, X), (Inline, X), (Block, X.view(1, 5, 32))])
def test_it_compiles_whole(make, x):
    stock, graphs = randomized(make()), []
    ours = patch(copy.deepcopy(stock))
    compiled = torch.compile(ours, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    assert_close(compiled(x), stock(x), **CLOSE)
    assert "kernel_loader.flash_attention" in graphs[0]


def test_a_block_scripts_and_traces():
    stock, x = randomized(Block()), X.view(1, 5, 32)
    ours = patch(copy.deepcopy(stock))
    for tool in (torch.jit.script, lambda model: torch.jit.trace(model, x[:, :3])):
        assert_close(tool(ours)(x), stock(x), **CLOSE)


@pytest.mark.slow
def test_no_model_library_is_needed():
    program = """if True:
        import sys
        sys.modules.update(transformers=None, diffusers=None)
        import pickle, torch, kernel_loader as loader
        layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
        want = layer(x := torch.randn(2, 3, 32))
        layer = pickle.loads(pickle.dumps(loader.quantize(layer)))
        torch.testing.assert_close(layer(x), want, atol=0.1, rtol=0)
        assert "quantized_linear" in loader.describe(loader.unpatch(layer))
    """
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)
