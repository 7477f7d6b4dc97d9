"""The `quantized_linear` op, against the float64 product with the dequantized weight."""

import random

import pytest
import torch
from torch.testing import assert_close

from kernel_loader import KernelLoader, QuantizedWeight
from kernel_loader.extensions.core.checking.case import KERNEL_DTYPES, Draw
from kernel_loader.extensions.ops.quantized import QuantizedLinearCpu
from kernel_loader.extensions.ops.quantized.samples import GRAD, layer, random_weight
from kernel_loader.extensions.shared.blocks import weight as weight_module
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.nn import QuantizedLinear
from kernel_loader.op_builder import isa as isas
from tests.support.conformance import assert_conforms

NAME = "quantized_linear_cpu"


@pytest.fixture
def draw():
    return Draw(0, torch.float32)


def product(x, weight):
    kernel = KernelLoader(strict=True).load("quantized_linear")
    assert kernel.select(x, weight) == NAME
    return kernel(x, weight)


def exact(x, weight):
    return x.double() @ weight.dequantize().double().T


def assert_exact_on_whole_numbers(format, draw):
    """Nothing is rounded if each group of x holds whole numbers, with 127 the largest."""
    weight = random_weight(draw, format, 70, 512)
    for rows in (1, 12, 35):
        x = draw.integers(-127, 128, rows, 512).float()
        x[:, 5::32] = 127
        want = exact(x, weight)
        assert (product(x, weight) - want).abs().max() < 2e-6 * want.abs().max()


@pytest.mark.parametrize("format", FORMATS)
def test_exact_where_x_needs_no_rounding(isa, format, draw):
    assert_exact_on_whole_numbers(format, draw)


@pytest.mark.parametrize("name", [*filter(isas.cpu_has, QuantizedLinearCpu._extra_isas)])
def test_each_set_with_byte_dot_products(name, draw, monkeypatch):
    monkeypatch.setattr(QuantizedLinearCpu, "_specs", lambda self: (self.spec_for(name),))
    for format in FORMATS:
        assert_exact_on_whole_numbers(format, draw)


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("format", FORMATS)
def test_the_largest_sums_do_not_overflow(isa, format, byte):
    _, size, scales, _ = FORMATS[format]
    blocks = torch.full((3, size), byte, dtype=torch.uint8)
    blocks[:, scales] = 0x3C
    weight = QuantizedWeight.from_gguf(blocks, format)
    x = torch.tensor([[1.0], [-1.0]]).expand(2, weight.shape[1])
    for rows in (x, x.repeat(8, 1)):
        assert_close(product(rows, weight), exact(rows, weight).float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_the_error_is_within_one_percent(format, dtype, draw):
    x, weight = draw(64, 256).to(dtype), random_weight(draw, format, 33, 256)
    got, want = product(x, weight), exact(x, weight)
    assert got.dtype == dtype
    assert (got - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("seed", range(16))
def test_drawn_shapes(isa, seed, monkeypatch):
    monkeypatch.setattr(weight_module, "_SLAB_VALUES", 1)
    drawn, format = random.Random(seed), [*FORMATS][seed % len(FORMATS)]
    rows, outputs = (int(most ** drawn.random()) for most in (100, 200))
    inputs, dtype = FORMATS[format].values * drawn.randint(1, 3), drawn.choice(KERNEL_DTYPES)
    case = layer(f"drawn_{seed}", format, (rows,), inputs, outputs + 8, bias=seed % 3)
    assert_conforms(NAME, case.arguments(dtype), dtype, GRAD if seed % 3 else ("x",))


@pytest.mark.parametrize("format", FORMATS)
def test_an_outlier_in_any_column_is_not_rounded(isa, format, draw):
    """The rest of x is whole numbers, with 127 the largest in each group."""
    x, weight = draw.integers(-127, 128, 512, 512).float(), random_weight(draw, format, 70, 512)
    x[:, 5::16] = 127
    x.diagonal().copy_(draw(512).sign() * 7777.7)
    x[::3, 300] = -5555.5
    want = exact(x, weight)
    assert (product(x, weight) - want).abs().max() < 2e-6 * want.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("inputs", "outliers"),
    [
        (32, {5: 100}),
        (256, {5: 30}),
        (256, {5: 1e30}),
        (256, {5: 1e7, 6: -1e4, 200: 100}),
        (256, dict.fromkeys(range(5, 256, 32), 1000)),
    ],
    ids=["one group", "small", "huge", "hidden by others", "in every group"],
)
def test_outliers_leave_their_neighbours_their_bits(inputs, outliers, dtype, draw):
    x, matrix = draw(inputs, 8).t().to(dtype), draw(64, inputs)
    for column, size in outliers.items():
        x[:, column], matrix[:, column] = size, 0
    weight = QuantizedWeight.quantize(matrix)
    assert (product(x, weight) - exact(x, weight)).norm() < 0.01 * exact(x, weight).norm()


@pytest.mark.parametrize("seed", range(4))
def test_rows_with_long_tails(seed, draw):
    """More values stand out than a row's list holds."""
    x, weight = (draw(100, 128) * 4**seed).clamp(max=60).exp(), random_weight(draw, "q5_0", 40, 128)
    x[::2] *= draw.bools(50, 128)
    want = exact(x, weight)
    assert ((product(x, weight) - want).norm(dim=1) < 0.02 * want.norm(dim=1)).all()


@pytest.mark.parametrize("format", ["q4_1", "q8_0"])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(format, draw):
    x, weight = draw(301, 64) ** 5, random_weight(draw, format, 170, 64)
    torch.set_num_threads(1)
    alone = torch.cat([product(part, weight) for part in x.split([1, 2, 12, 286])])
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        assert torch.equal(product(x, weight), alone)


@pytest.mark.parametrize("format", FORMATS)
def test_matrices_give_the_bits_of_single_rows(format, draw):
    """AMX takes 16 rows, four groups and two panels at a time; each size here leaves some over."""
    drawn, values = random.Random(format), FORMATS[format].values
    for rows in (5, 17, 101):
        inputs = values * drawn.randint(1, max(2, 352 // values))
        x, weight = draw(rows, inputs) ** 3, random_weight(draw, format, 70, inputs)
        x[1, 0] = torch.nan
        alone = torch.cat([product(part, weight) for part in x.split(3)])
        assert_close(product(x, weight), alone, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", ["q8_0", "q4_k"])
def test_rows_of_any_magnitude_stay_apart(isa, format, draw):
    x, weight = draw(6, 256), random_weight(draw, format, 40, 256)
    x[0, 200], x[1, 3], x[2] = torch.nan, torch.inf, 0
    x[3:] *= torch.tensor([[1e-30], [1e30], [1.0]])
    got, want = product(x, weight), exact(x, weight)
    assert got[:2].isnan().all()
    assert not got[2].any()
    assert ((got - want)[3:].norm(dim=1) < 0.02 * want[3:].norm(dim=1)).all()


def test_one_plan_serves_every_weight_of_its_layout(draw):
    kernel, x = KernelLoader().load("quantized_linear"), draw(1, 256)
    for format, outputs in [("q4_0", 32), ("q4_0", 32), ("q4_k", 32), ("q4_0", 31)]:
        weight = random_weight(draw, format, outputs, 256)
        assert (kernel(x, weight) - exact(x, weight)).norm() < 0.02 * exact(x, weight).norm()
    assert sum(map(len, kernel._plans.values())) == 3


def test_autocast_and_float64(draw):
    kernel, weight = KernelLoader().load("quantized_linear"), random_weight(draw, "q8_0", 8, 32)
    x, bias = draw(3, 32), draw(8)
    with torch.autocast("cpu"):
        assert torch.equal(kernel(x, weight, bias), kernel(x.bfloat16(), weight, bias.bfloat16()))
    assert kernel.select(x.double(), weight) == "quantized_linear_reference"
    assert_close(kernel(x.double(), weight), exact(x, weight))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:There is a performance drop")
@pytest.mark.parametrize(
    "transform",
    [
        lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager"),
        lambda layer, x: torch.export.export(layer, (x,)).module(),
        lambda layer, x: torch.jit.trace(layer, x),
        lambda layer, x: torch.func.vmap(layer),
    ],
    ids=["compile", "export", "jit", "vmap"],
)
def test_torchs_tools(transform, draw):
    layer, x = QuantizedLinear(random_weight(draw, "q6_k", 40, 256), draw(40)), draw(3, 256)
    torch.compiler.reset()
    runs = (transform(layer, draw(3, 256)), layer)
    got, want = (run(x.requires_grad_()) for run in runs)
    assert torch.equal(got, want)
    assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (got, want)))


def test_forward_mode_goes_to_the_reference(draw):
    layer, x, tangent = QuantizedLinear(random_weight(draw, "q5_1", 8, 32)), draw(32), draw(32)
    assert_close(torch.func.jvp(layer, (x,), (tangent,))[1], exact(tangent, layer.weight).float())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(x=torch.ones(2, 64)), ValueError, "x has shape .* last size must be 32"),
        (dict(x=torch.ones(2, 32).int()), TypeError, "x has dtype int32"),
        (
            dict(x=torch.ones(2, 32, device="meta")),
            ValueError,
            "weight is on cpu, but x is on meta",
        ),
        (dict(weight=torch.ones(8, 32)), TypeError, "weight must be a QuantizedWeight"),
        (dict(bias=torch.ones(9)), ValueError, r"bias has shape \(9,\); it must be \(8,\)"),
        (dict(bias=torch.ones(8).half()), TypeError, "bias has dtype float16"),
    ],
)
def test_bad_input(change, error, message, draw):
    given = dict(x=torch.ones(2, 32), weight=random_weight(draw, "q8_0", 8, 32))
    with pytest.raises(error, match=message):
        KernelLoader().load("quantized_linear")(**given | change)
