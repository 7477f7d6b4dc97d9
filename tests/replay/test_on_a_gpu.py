"""Graphs on a real GPU: what the stand-in assumes of CUDA and of torch. Skipped with no GPU."""

import copy
import threading

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import describe, patch, quantize
from kernel_loader._replay import capture, graphs
from tests.replay.test_decoding import FAMILIES, IDS, generated, tiny
from tests.replay.test_graph_capture import Net
from tests.replay.test_graph_decoding import SAMPLING, Streamer
from tests.replay.test_graph_passes import SIZES, batches, encoder
from tests.support.replaying import twins

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.fixture
def launched(monkeypatch):
    """Each graph that ran."""
    found, run = [], capture.Graph.run
    monkeypatch.setattr(capture.Graph, "run", lambda *args: found.append(args[0]) or run(*args))
    monkeypatch.setattr(graphs, "_SLOWEST", 1e9)
    monkeypatch.setattr(graphs, "_LAG_SECONDS", 1e9)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield found


def assert_right(model, calls=7):
    inputs = torch.randn(calls, 3, 8, device=DEVICE)
    assert_close([model(x) for x in inputs], [Net.forward(model, x) for x in inputs], **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_gives_the_stock_values(family, launched):
    stock, ids = tiny(family).to(DEVICE), torch.cat([IDS, IDS[1:]]).to(DEVICE)
    model = patch(copy.deepcopy(stock))
    for given, settings in ((ids[1:2], {}), (ids, {"attention_mask": ids != 0})) * 4:
        launched.clear()
        found, want = (generated(each, given, **settings) for each in (model, stock))
        assert_close((found.sequences, found.logits), (want.sequences, want.logits), **CLOSE)
        assert len(launched) >= 2 * 20, describe(model)


@pytest.mark.parametrize("prepare", [patch, quantize])
def test_graphs_of_half_and_quantized_weights_pass_their_trial(prepare, launched):
    model = prepare(tiny("llama", hidden_size=256, head_dim=64).to(DEVICE, torch.bfloat16))
    for rows in (1, 2):
        launched.clear()
        generated(model, IDS[-rows:].to(DEVICE) + 3)
        assert len(launched) >= 2 * 20, describe(model)


def test_sampling_stops_and_streams_as_without_graphs(launched):
    runs = []
    for model in twins(tiny("llama").to(DEVICE)):
        torch.manual_seed(0)
        settings = dict(SAMPLING, streamer=Streamer(), max_new_tokens=200, min_new_tokens=10)
        runs.append((model.generate(IDS.to(DEVICE) + 3, **settings).tolist(), settings["streamer"]))
    assert launched and runs[0] == runs[1]


def test_an_encoder_shares_a_graph_among_sizes(launched):
    stock = encoder("bert").to(DEVICE)
    model = patch(copy.deepcopy(stock))
    for given in batches(SIZES, True):
        given = {name: tensor.to(DEVICE) for name, tensor in given.items()}
        assert_close(dict(model(**given)), dict(stock(**given)), **CLOSE)
    assert len(launched) == 2 + 3 and len({*launched}) == 1, describe(model)


def test_other_streams_and_threads_that_draw_random_numbers(launched):
    model, passed = patch(Net().to(DEVICE), replay=True), []

    def work():
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            passed.append(assert_right(model, 200))

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(passed) == 3 and launched


def test_a_broken_capture_leaves_the_process_sound(launched):
    x, device = torch.ones(4, device=DEVICE), torch.empty(0, device=DEVICE).device
    torch.manual_seed(0)
    want = torch.rand(4, device=DEVICE)
    torch.manual_seed(0)
    with pytest.raises(Exception, match="its capture failed"):
        capture.Graph(lambda inputs: [x * inputs[0].sum().item()], [x], device, 0)
    assert torch.equal(torch.rand(4, device=DEVICE), want)
    torch.cuda.empty_cache()
    assert_right(patch(Net().to(DEVICE), replay=True))
    assert launched


def test_it_steps_aside_in_the_callers_capture(launched):
    model, x = patch(Net().to(DEVICE), replay=True), torch.randn(3, 8, device=DEVICE)
    assert_right(model)
    launched.clear()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = model(x)
    x.normal_()
    graph.replay()
    assert not launched
    assert_close(found, Net.forward(model, x), **CLOSE)
