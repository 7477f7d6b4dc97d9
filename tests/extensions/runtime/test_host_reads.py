"""No tracer keeps a value that we read on the host: the program follows it, or is refused."""

import copy

import pytest
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from kernel_loader import KernelLoader, SeqLenInfo
from kernel_loader.compat import flash_attn
from kernel_loader.compat.colossalai import ColoAttention
from kernel_loader.compat.flash_attn.bert_padding import unpad_input
from kernel_loader.integrations.transformers import patch
from tests.extensions.runtime.test_torch_tools import CLOSE, Exported
from tests.support.patching import IDS, tiny

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

RECORDERS = {
    "jit": lambda f, *args: torch.jit.trace(f, args, check_trace=False),
    "make_fx": lambda f, *args: make_fx(f)(*args),
    "pre_dispatch": lambda f, *args: make_fx(f, pre_dispatch=True)(*args),
}
TRACERS = RECORDERS | {
    "fake": lambda f, *args: make_fx(f, tracing_mode="fake")(*args),
    "symbolic": lambda f, *args: make_fx(f, tracing_mode="symbolic")(*args),
    "export": lambda f, *args: torch.export.export(Exported(f), args, strict=False).module(),
}
X = torch.randn(2, 4, 1, 8, generator=torch.Generator().manual_seed(0))
MASKS = torch.tensor([[[1, 1, 1, 1], [1, 1, 1, 1]], [[1, 1, 0, 0], [0, 1, 1, 1]]])
LENGTHS = torch.tensor([[1, 2], [3, 1]], dtype=torch.int32)
TOTALS = torch.tensor([[0, 4, 8], [0, 3, 8]], dtype=torch.int32)


def attend(x, info=None, **options):
    return KernelLoader().load("flash_attention")(x, x, x, info, **options)


def varlen(x, totals):
    return flash_attn.flash_attn_varlen_func(*[x.flatten(0, 1)] * 3, totals, totals, 8, 8)


def decode(x, lengths):
    return flash_attn.flash_attn_with_kvcache(x[:, :1], x, x, cache_seqlens=lengths)


def colossal(x, mask):
    keywords = ColoAttention.prepare_attn_kwargs((2, 1, 4, 4), x.dtype, "cpu", mask, is_causal=True)
    return ColoAttention.attention(*[x.transpose(1, 2)] * 3, **keywords)


READERS = {
    "materialize": (lambda x, mask: attend(x, SeqLenInfo.materialize(mask)), MASKS),
    "from_lengths": (lambda x, lengths: attend(x, SeqLenInfo.from_lengths(lengths)), LENGTHS),
    "scale": (lambda x, scale: attend(x, scale=scale), torch.tensor([0.5, 2.0])),
    "varlen": (varlen, TOTALS),
    "kvcache": (decode, LENGTHS),
    "unpad_input": (lambda x, mask: unpad_input(x, mask)[2] + x.sum(), MASKS),
    "colossalai": (colossal, MASKS),
}


@pytest.mark.parametrize("tracer", RECORDERS)
@pytest.mark.parametrize("name", READERS)
def test_a_value_that_follows_from_an_input_is_refused_or_followed(name, tracer):
    function, values = READERS[name]
    if name in ("varlen", "kvcache") and tracer != "jit":  # these leave their lengths unread
        program = RECORDERS[tracer](function, X, values[0].clone())
        assert_close(program(X, values[1]), function(X, values[1]), **CLOSE)
        return
    with pytest.raises(RuntimeError, match="is read on the host"):
        RECORDERS[tracer](lambda x, value: function(x, value.clone()), X, values[0])


@pytest.mark.slow
@pytest.mark.parametrize("tracer", ["fake", "symbolic", "export"])
@pytest.mark.parametrize("name", READERS)
def test_a_tracer_with_no_values_refuses_or_follows_them(name, tracer):
    function, (first, second) = READERS[name]
    try:
        program = TRACERS[tracer](function, X, first.clone())
    except (RuntimeError, TypeError):
        return
    assert_close(program(X, second), function(X, second), **CLOSE)


@pytest.mark.parametrize("name", READERS)
def test_a_constant_still_traces(name):
    function, (_, constant) = READERS[name]
    traced = RECORDERS["jit"](lambda x: function(x, constant), X.cos())
    assert_close(traced(X), function(X, constant), **CLOSE)


@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
def test_a_random_mask_is_no_constant(tracer):
    with pytest.raises(RuntimeError, match="the padding mask is read on the host"):
        TRACERS[tracer](lambda x: attend(x, SeqLenInfo.materialize(torch.rand(2, 4) < 0.5)), X)


@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
def test_a_mask_that_was_prepared_outside_is_read_by_the_program(tracer):
    def run(x, mask):
        return ColoAttention.attention(x, x, x, **keywords | {"attention_mask": mask})

    keywords = ColoAttention.prepare_attn_kwargs((2, 1, 4, 4), X.dtype, "cpu", is_causal=True)
    x, mask = X.transpose(1, 2), keywords["attention_mask"]
    stricter = mask.index_fill(3, torch.tensor([1]), -torch.inf)
    assert_close(TRACERS[tracer](run, x, mask)(x, stricter), run(x, stricter), **CLOSE)


@pytest.mark.parametrize(
    "tracer", ["jit", "make_fx", pytest.param("export", marks=pytest.mark.slow)]
)
def test_a_patched_model_follows_the_bounds_of_its_documents(tracer):
    def logits(totals):
        return model(ids, cu_seq_lens_q=totals, cu_seq_lens_k=totals, use_cache=True).logits

    stock, ids = tiny().requires_grad_(False), IDS[:1, :8]
    model = patch(copy.deepcopy(stock))
    apart = [
        stock(ids[:, a:b], position_ids=torch.arange(a, b)[None]).logits
        for a, b in ((0, 3), (3, 8))
    ]
    examples = [TOTALS[0].clone(), *[TOTALS[0, ::2]] * (tracer == "jit")]
    for example in examples:
        assert_close(TRACERS[tracer](logits, example)(TOTALS[1]), torch.cat(apart, 1), **CLOSE)


@pytest.mark.parametrize("padded", [False, True])
def test_a_patched_model_runs_on_fake_tensors(padded):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        model = patch(transformers.LlamaForCausalLM(tiny().config))
        ids = mode.from_tensor(IDS)
        out = model(ids, attention_mask=torch.ones_like(ids) if padded else None, labels=ids)
        out.loss.backward()
    assert out.logits.shape == (2, 9, 50)
