"""A decoding step's graph, from the stand-in for a GPU, with our Triton kernels put in."""

import copy
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import KernelLoader, patch
from kernel_loader.extensions.core.torch_private import without_dispatch_modes
from kernel_loader.extensions.ops.attention import cache_contract
from kernel_loader.extensions.runtime.launcher import Launcher
from tests.extensions.shared.triton.watching import Launches
from tests.replay.test_decoding import IDS, generated, growing, tiny
from tests.support.gpu import as_gpu
from tests.support.operators import Operators

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of NaN
]


def unwatched(function):
    """The interpreter calls torch too."""

    def call(*args, **kwargs):
        with without_dispatch_modes():
            return function(*args, **kwargs)

    return call


def onto_triton(graph):
    for place, (func, args, *rest) in enumerate(graph.nodes):
        if func.namespace == "kernel_loader" and func.overloadpacket.__name__ != "linear":
            KernelLoader(strict=True).load(name := f"{func.overloadpacket.__name__}_triton")
            graph.nodes[place] = func, (*args[:-1], name), *rest


def launches_of_a_step(layers, monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    sizes = dict(hidden_size=32, num_attention_heads=2, num_key_value_heads=1, head_dim=16)
    stock = tiny("llama", num_hidden_layers=layers, **sizes).bfloat16()
    model, graphs, mask = patch(copy.deepcopy(stock)), [], (IDS[:1] != 0).long()
    traced, within, launches = Launcher.run_traced, Operators(), Launches()

    def watched(*args):
        with within:
            return traced(*args)

    def watched_replay():
        with launches, monkeypatch.context() as patched:
            patched.setattr(Launcher, "run_traced", watched)
            patched.setattr(GridExecutor, "__call__", unwatched(GridExecutor.__call__))
            type(step).replay(step)

    with as_gpu() as gpu:
        gpu.on_replay = graphs.append
        generated(model, IDS[:1], 6, attention_mask=mask)
        (step,) = {graph for graph in graphs if "paged_attention" in graph.names}
        onto_triton(step)
        step.replay = watched_replay
        found, want = (generated(m, IDS[:1], 2, attention_mask=mask) for m in (model, stock))
    assert_close(found.logits, want.logits, rtol=0, atol=0.05 * float(want.logits[1].abs().max()))
    of_torch = [name for name in step.names if not hasattr(torch.ops.kernel_loader, name)]
    ours = [launch.fn.__name__ for launch, *_ in launches._recorded]
    return Counter([*ours, *of_torch, *within.names])


def test_a_layer_takes_nine_launches(monkeypatch):
    monkeypatch.setattr(growing, "LEAST_CAPACITY", 16)
    monkeypatch.setattr(cache_contract, "_checked_on_a_cpu", lambda x: None)
    of_a_layer = launches_of_a_step(2, monkeypatch) - launches_of_a_step(1, monkeypatch)
    assert of_a_layer.total() == 9, of_a_layer
