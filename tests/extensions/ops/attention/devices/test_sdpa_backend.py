"""flash_attention_sdpa: its values, and the form in which each call reaches torch."""

import pytest
import torch
from hypothesis import given, settings
from torch.overrides import TorchFunctionMode

from kernel_loader import KernelLoader, SeqLenInfo
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention.adapters import sdpa, sdpa_kernel
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.support.adapter_calls import adapter_calls, assert_adapts
from tests.support.conformance import assert_conforms

NAME = "flash_attention_sdpa"
OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
attention = KernelLoader().load(NAME)


def inputs(queries, keys, dtype=torch.float32, kv_heads=2, value_dim=8):
    draw = Draw(0, dtype)
    q, k = draw(2, queries, 4, 8), draw(2, keys, kv_heads, 8)
    return {"q": q, "k": k, "v": draw(2, keys, kv_heads, value_dim)}


class Recording(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function is not torch.nn.functional.scaled_dot_product_attention
        if function is OPERATOR:
            self.calls.append(dict(zip(("q", "k", "v", "mask"), args, strict=True)) | kwargs)
        return function(*args, **(kwargs or {}))


class Careless(TorchFunctionMode):
    """A kernel that gives NaN on a row of False, -inf or finfo.min, as some GPU kernels do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not OPERATOR:
            return function(*args, **(kwargs or {}))
        q, k, v, mask = args
        bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
        scores = (q @ k.mT * kwargs["scale"] + bias) * 2  # overflows, as the change to base 2 does
        return (scores / 2).softmax(-1).to(v.dtype) @ v


def calls_for(**arguments):
    with Recording() as recording:
        attention(**arguments)
    return recording.calls


@pytest.mark.parametrize("block", [1024, 7])
@settings(max_examples=120, derandomize=True, deadline=None)
@given(call=adapter_calls())
def test_random_calls_match_float64(block, call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sdpa, "_BLOCK", block)
        patch.setattr(sdpa, "_CPU_WINDOW_BLOCK", block)
        assert_adapts(sdpa.flash_attention, call)


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-60])
@pytest.mark.parametrize("lengths", [(40, 40), (30, 40), (3, 40), (1, 40), (40, 20), (5, 5)])
def test_any_scale_with_causal(lengths, scale):
    call = inputs(*lengths) | {"causal": True, "scale": scale}
    assert_conforms(NAME, call, "float32", "qkv")


def test_float64_with_a_float32_mask():
    call = inputs(20, 600, torch.float64) | {"attn_mask": Draw(1, torch.float32)(20, 600)}
    assert_conforms(NAME, call, "float64", "qkv")


def test_slopes_get_a_gradient():
    call = inputs(20, 30) | {"alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0.05])}
    assert_conforms(NAME, call, "float32", ["q", "alibi_slopes"])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [1, 3, 17])
@pytest.mark.parametrize("name", ["q", "k"])
def test_nan_comes_out(name, length, causal):
    call = inputs(length, length) | {"causal": causal}
    call[name][0, 0, 0, 0] = torch.nan
    assert torch.equal(attention(**call).isnan(), textbook(**call).isnan())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fill", [False, -torch.inf, "lowest"])
def test_hidden_rows_are_safe_from_the_kernel(fill, dtype):
    call = {name: x.requires_grad_() for name, x in inputs(20, 30, dtype, kv_heads=4).items()}
    mask = torch.ones(20, 30, dtype=torch.bool if fill is False else dtype)
    mask[3] = torch.finfo(dtype).min if fill == "lowest" else fill
    with Careless():
        heads_first = (x.transpose(1, 2) for x in call.values())
        assert OPERATOR(*heads_first, mask, scale=1.0).isnan().any()
        out = attention(**call, attn_mask=mask)
    grads = torch.autograd.grad(out.sum(), list(call.values()))
    assert all(x.isfinite().all() for x in (out, *grads))
    if fill != "lowest":
        assert not out[:, 3].any() and not grads[0][:, 3].any()


@pytest.mark.parametrize("lengths", [(40, 40), (60, 40), (30, 40)])
def test_causal_needs_no_mask(lengths):
    (call,) = calls_for(**inputs(*lengths), causal=True)
    assert call["mask"] is None and call["is_causal"]


def test_inputs_are_not_copied():
    arguments = inputs(40, 40, kv_heads=4)
    (call,) = calls_for(**arguments, causal=True)
    assert all(call[name].data_ptr() == x.data_ptr() for name, x in arguments.items())


def test_decoding_folds_the_group_and_reads_only_the_window():
    (call,) = calls_for(**inputs(1, 300), causal=True, window=(99, 0))
    assert call["mask"] is None and not call["is_causal"]
    assert call["q"].shape == (2, 2, 2, 8) and call["k"].shape == (2, 2, 100, 8)


def test_an_expanded_mask_is_not_made_real():
    mask = torch.ones(2, 1, 1, 30, dtype=torch.bool).expand(2, 4, 20, 30)
    assert calls_for(**inputs(20, 30), attn_mask=mask)[0]["mask"].shape == (2, 1, 1, 30)


def test_a_window_takes_linear_memory():
    calls = calls_for(**inputs(2000, 2000), window=(50, 0))
    assert max(call["mask"].numel() for call in calls) == 256 * (256 + 50)


def test_packed_sequences_need_no_mask_and_share_calls():
    packed = {name: x[0] for name, x in inputs(140, 140).items()}
    calls = calls_for(**packed, seq_len_info_q=SeqLenInfo.from_lengths([20, 20, 100]), causal=True)
    assert [(c["q"].shape[::2], c["mask"]) for c in calls] == [((2, 20), None), ((1, 100), None)]


def test_dropout_follows_the_seed_and_may_drop_everything():
    def run(seed, p):
        torch.manual_seed(seed)
        return attention(**inputs(20, 20), dropout_p=p)

    assert torch.equal(run(0, 0.5), run(0, 0.5)) and not torch.equal(run(0, 0.5), run(1, 0.5))
    assert not run(0, 1.0).any()


@pytest.mark.parametrize("option", ["causal", "attn_mask", "seq_len_info_q"])
def test_meta_tensors(option):
    value = {
        "causal": True,
        "attn_mask": torch.ones(30, dtype=torch.bool, device="meta"),
        "seq_len_info_q": SeqLenInfo.from_lengths([30, 4]),
    }[option]
    call = {name: x.to("meta") for name, x in inputs(30, 30, value_dim=5).items()}
    out = attention(**call, **{option: value})
    assert out.is_meta and out.shape == (2, 30, 4, 5)


@pytest.mark.parametrize(
    "options",
    [
        lambda n: {"causal": True},
        lambda n: {"window": (25, 2), "attn_mask": torch.arange(n) > 4, "scale": -0.3},
        lambda n: {"causal": True, "seq_len_info_q": SeqLenInfo.from_lengths([n, 3])},
    ],
    ids=["causal", "masked", "padded"],
)
def test_compiles_to_one_graph_for_every_length(options):
    graphs = []

    def backend(graph, example):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(
        lambda call: attention(**call), backend=backend, fullgraph=True, dynamic=True
    )
    for length in (20, 9, 70):
        call = inputs(length, length) | options(length)
        torch.testing.assert_close(compiled(call), textbook(**call))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("arguments", "said", "unsaid"),
    [
        ({"causal": True}, "flash_attention kernel", "mask"),
        ({"dropout_p": 0.1}, sdpa_kernel.QUADRATIC, "mask"),
        ({"window": (3, 3)}, "needs a dense mask", "square"),
        ({"attn_mask": torch.zeros(30)}, "flash_attention kernel", "expand"),
        ({"attn_mask": torch.zeros(30), "causal": True}, "must expand the mask", "square"),
    ],
)
def test_explain_says_what_a_call_costs(arguments, said, unsaid):
    notes = attention.explain(**inputs(30, 30, value_dim=5), **arguments).split("\n", 1)[1]
    assert said in notes and unsaid not in notes
