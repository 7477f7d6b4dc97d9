"""The products with float and quantized weights, in Triton's interpreter."""

import copy
import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kernel_loader import KernelLoader, QuantizedWeight, quantize, record_calls
from kernel_loader._dispatch import ops
from kernel_loader.extensions.core.call import Call
from kernel_loader.extensions.core.checking.accuracy import mismatches, with_grad
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw
from kernel_loader.extensions.ops.fused import samples as fused
from kernel_loader.extensions.ops.quantized import samples as quantized
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.samples import random_weight
from tests.extensions.shared.triton.watching import Launches, Touched, poison_new_memory
from tests.support.accelerator import waits
from tests.support.conformance import samples_of
from tests.support.planes import in_planes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("interpreted", "as_on_a_gpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of NaN
]
PRODUCTS = "kernel_loader.extensions.shared.triton.products"
WIDE = 67  # the outputs that take the tiles of a wide weight
GATE = dict(activation="silu", gated=True)
SEEDED = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    poison_new_memory(monkeypatch)
    with in_planes():
        yield


def load(op):
    return KernelLoader(strict=True).load(f"{op}_triton")


def floats(weight, x):
    return weight.dequantize().to(x.dtype) if isinstance(weight, QuantizedWeight) else weight


def exact_fused(x, weights, **others):
    """The samples' own formulas allow for the CPU's rounding of x, which a GPU does not need."""
    return fused.textbook(x, [floats(weight, x) for weight in weights], **others)


def exact_quantized(x, weight, bias=None):
    return exact_fused(x, [weight], biases=[bias])[0]


EXACT = {"fused_linear": exact_fused, "quantized_linear": exact_quantized}


def check(op, case, dtype):
    arguments = with_grad(case.arguments(dtype), case.grad)
    with Touched() as touched:
        assert not mismatches(load(op), EXACT[op], arguments, dtype), (case.name, dtype)
    assert not (touched.outside or touched.racing or touched.failed_assertions)


@pytest.mark.parametrize("op", EXACT)
def test_the_samples(op):
    """Those that are named for a format are left to the tests of each format."""
    cases = [c for c in samples_of(op).cases if c.name.removesuffix("_vector") not in FORMATS]
    for place, case in enumerate(cases):
        check(op, case, KERNEL_DTYPES[1 + place % 2])


@pytest.mark.parametrize("format", [*FORMATS, None])
def test_each_format_with_tails(format):
    """Each width is past one step of its tile, and 4-bit halves differ where they can."""
    block = FORMATS[format].values if format else 8
    for rows, dtype, inputs, outputs in [
        (1, "bfloat16", 4096, 3),
        (1, "float32", 0, 5),
        (5, "bfloat16", 1024, 17),
        (16, "float16", 256, WIDE if format else 9),
    ]:
        case = fused.layers("tails", (rows,), inputs + block, [outputs], [format] * bool(format))
        check("fused_linear", case, dtype)


@pytest.mark.oldest_triton
@pytest.mark.parametrize("format", ["q8_0", "q4_0", None])
@pytest.mark.parametrize("rows", [1, 8])
def test_whole_tiles_in_the_fewest_launches(format, rows):
    outputs = [WIDE if format == "q4_0" else 4] * 2
    case = fused.layers(
        "gate", (rows,), 2048, outputs, [format] * 2 * bool(format), **GATE, norm="rms"
    )
    with Launches() as launches:
        check("fused_linear", case, "bfloat16")
    assert [*launches.grids] == ["normalize"] * (rows > 1) + ["multiply"]


@settings(SEEDED, max_examples=20)
@given(data=st.data())
def test_random_calls(data):
    draw = data.draw
    formats = draw(st.lists(st.sampled_from([*FORMATS]), min_size=1, max_size=3))
    count, formats = len(formats), formats if draw(st.integers(0, 2)) else []
    unit = max([FORMATS[format].values for format in formats], default=8)
    outputs = draw(st.lists(st.integers(1, 9), min_size=count, max_size=count))
    options = dict(norm=draw(st.sampled_from([None, "rms", "layer"])))
    options["bias"] = draw(st.lists(st.booleans(), min_size=count, max_size=count))
    if count == 2 and draw(st.booleans()):
        options["gated"], outputs = True, outputs[:1] * 2
    if count == 1 or "gated" in options:
        options["activation"] = draw(st.sampled_from([None, "relu", "silu", "gelu", "gelu_tanh"]))
    options["residual"] = count == 1 and draw(st.booleans())
    rows = draw(st.sampled_from([(), (1, 1), (2,), (3, 1), (17,)]))
    inputs = unit * draw(st.integers(1, 3))
    case = fused.layers("random", rows, inputs, outputs, formats, **options)
    check("fused_linear", case, draw(st.sampled_from(KERNEL_DTYPES)))


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_unpacked_exactly(format):
    weight = random_weight(Draw(0, torch.float32), format, 70, 3 * FORMATS[format].values)
    ids = torch.tensor([[69, 0, 33], [5, 0, 0]], dtype=torch.int32).t()[:, 0]
    assert torch.equal(load("quantized_embedding")(ids, weight), weight.dequantize()[ids])


def test_the_extreme_scales_of_mxfp4():
    blocks = torch.randint(256, (4, 17), dtype=torch.uint8, generator=torch.manual_seed(0))
    blocks[:, 0] = torch.tensor([0, 1, 2, 252])
    weight = QuantizedWeight.from_gguf(blocks, "mxfp4")
    assert torch.equal(load("quantized_embedding")(torch.arange(4), weight), weight.dequantize())


@pytest.mark.parametrize("size", [2.0**-60, 2.0**38])
@pytest.mark.parametrize("format", ["q8_0", "q4_k", "mxfp4"])
def test_one_row_of_very_small_or_large_values(format, size):
    arguments = quantized.layer("one", format, (), 256, 4, bias=False).arguments("bfloat16")
    arguments["x"] *= size
    assert not mismatches(load("quantized_linear"), exact_quantized, arguments, "bfloat16")


def test_an_id_out_of_range_fails_on_the_device_and_reads_nothing(monkeypatch):
    weight, look_up = (
        random_weight(Draw(0, torch.float32), "q4_0", 40, 64),
        load("quantized_embedding"),
    )
    with pytest.raises(IndexError, match="ids holds 40"):
        look_up(torch.tensor([40]), weight)
    monkeypatch.setattr(
        "kernel_loader.extensions.ops.quantized.triton.check_range", lambda *_: None
    )
    for bad in (-1, 40, 2**32):
        ids = torch.tensor([3, bad])
        with Touched() as touched, waits() as waited:
            look_up(ids, weight)
        assert touched.failed_assertions
        assert not (touched.outside or waited)


@pytest.mark.parametrize(("format", "inputs"), [("q4_1", 288), ("q6_k", 256)])
def test_many_rows_and_the_gradient_take_bounded_scratch(format, inputs, monkeypatch):
    monkeypatch.setattr(f"{PRODUCTS}.launches._SCRATCH_VALUES", 1)
    sizes, new_empty = [], torch.Tensor.new_empty

    def noted(x, *shape, **options):
        made = new_empty(x, *shape, **options)
        sizes.append(made.numel())
        return made

    case = quantized.layer("slabs", format, (17,), inputs, 150)
    check("quantized_linear", case, "bfloat16")
    arguments = with_grad(case.arguments("float16"), case.grad)
    monkeypatch.setattr(torch.Tensor, "new_empty", noted)
    with Launches(run=False), waits() as waited:
        load("quantized_linear")(**arguments).sum().backward()
    assert max(sizes) == 128 * inputs
    assert not waited


def test_a_weight_in_a_cpus_packing_is_still_read_rightly():
    arguments = quantized.layer("moved", "q8_0", (2,), 1024, 5).arguments("float16")
    arguments["weight"] = arguments["weight"]._packed_as(in_planes=False)
    assert not mismatches(load("quantized_linear"), exact_quantized, arguments, "float16")


@pytest.mark.parametrize(
    ("rows", "outputs", "formats", "options"),
    [
        (1, [5000, 8, 8], ["q4_k", "q4_k", "q6_k"], dict(norm="rms", bias=[False, True, True])),
        (1, [32], [], dict(residual=True, activation="gelu")),
        (7, [2100, 2100], ["q4_0"] * 2, dict(GATE, norm="layer")),
        (2, [32], ["q8_0"], {}),
    ],
)
def test_the_first_use_check_runs_the_code_of_the_call(
    rows, outputs, formats, options, monkeypatch
):
    from kernel_loader.extensions.shared.triton.products import launches

    def code(kernel, grid, on, *arguments, **named):
        """All that Triton compiles for: only the coded numbers may differ."""
        numbers = arguments[: kernel.arg_names.index("LAYOUT")]
        kinds = [getattr(value, "dtype", type(value)) for value in numbers]
        codes.append((kinds, arguments[len(numbers) :], named))

    codes, kernel = [], load("fused_linear")
    arguments = fused.layers("call", (rows,), 512, outputs, formats, **options).arguments("float16")
    call = fused.FUSED_LINEAR._contract().bind(**arguments)[0]
    monkeypatch.setattr(launches, "launch", code)
    kernel(**arguments)
    (probe,) = samples_of("fused_linear").probe(call)
    kernel(**probe.arguments("float16"))
    assert codes[0] == codes[1]


def test_the_first_use_check_of_a_traced_call_has_every_tile():
    call = Call("cuda", 0, "float16", limits=(("formats", ("q4_0",)),))
    bind, kinds = quantized.QUANTIZED_LINEAR._contract().bind, set()
    for probe in samples_of("quantized_linear").probe(call):
        described = bind(**probe.arguments("float16"))[0]
        kinds.add(described.limit("methods") + described.limit("wide"))
    assert kinds == {("library", False), *itertools.product(("one_row", "few_rows"), (False, True))}


@pytest.mark.parametrize("op", ["fused_linear", "quantized_linear", "quantized_embedding"])
def test_the_first_use_check_passes_and_finds_a_wrong_layout(op, monkeypatch):
    from kernel_loader import NoKernelError
    from kernel_loader._dispatch import self_check
    from kernel_loader.extensions.shared.triton.products import launches

    monkeypatch.setenv("KERNEL_LOADER_SELF_CHECK", "1")
    monkeypatch.setattr(self_check, "_outcomes", {})
    x = torch.ones(2, dtype=torch.int64 if "embedding" in op else torch.bfloat16)[:, None].repeat(
        1, 64
    )

    def run(format):
        weight = random_weight(Draw(0, torch.float32), format, 4, 64)
        return load(op)(x, [weight] if op == "fused_linear" else weight)

    run("q4_0")
    layout_of = launches.layout_of
    monkeypatch.setattr(launches, "layout_of", lambda *sizes: layout_of(*sizes)._replace(middle=15))
    with pytest.raises(NoKernelError, match="self-check failed"):
        run("q5_0")


def test_a_quantized_model_decodes_and_trains_an_adapter_on_these_kernels(monkeypatch, request):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=1, tie_word_embeddings=True)
    names = {f"{op}_triton" for op in (*EXACT, "quantized_embedding")}
    monkeypatch.setenv("KERNEL_LOADER_PREFER", ",".join(names))
    ops.forget()
    request.addfinalizer(ops.forget)
    model = transformers.LlamaForCausalLM(config).eval()
    stock = copy.deepcopy(model)
    for name, layer in quantize(model, "q4_0", replay=False).named_modules():
        if hasattr(layer, "format"):
            stock.get_submodule(name).weight.data = layer.weight.dequantize()

    def results(model):
        shift = torch.zeros(1, 17, 32, requires_grad=True)  # in place of an adapter's output
        embedded = model.model.embed_tokens(torch.arange(17)[None]) + shift
        model(inputs_embeds=embedded).logits.square().sum().backward()
        with torch.no_grad():
            return shift.grad, model(torch.tensor([[5]])).logits

    with record_calls() as calls:
        got = results(model)
    assert names <= {*calls.counts}
    assert_close(got, results(stock), atol=1e-4, rtol=1e-4)


def test_an_exported_program_takes_any_number_of_rows_and_trains():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return kernel(x, weight)

    kernel, draw = load("quantized_linear"), Draw(0, torch.float32)
    weight, rows = random_weight(draw, "q4_0", 6, 64), {0: torch.export.Dim("rows")}
    program = torch.export.export(Layer(), (draw(3, 64),), dynamic_shapes=[rows]).module()
    compiled = torch.compile(Layer(), backend="aot_eager", fullgraph=True)
    for function, count in [(program, 2), (program, 20), (compiled, 2)]:
        x = draw(count, 64).requires_grad_()
        out = function(x)
        assert_close(out, x @ weight.dequantize().T)
        assert_close(torch.autograd.grad(out.sum(), x)[0][0], weight.dequantize().sum(0))
