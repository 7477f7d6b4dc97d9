"""Writing each block format. The `gguf` package reads the bytes back, and is the rival."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_loader import QuantizedWeight
from kernel_loader.extensions.core.refusal import Refusal, RefusalError
from kernel_loader.extensions.shared.blocks import encoding, kernels, search
from kernel_loader.extensions.shared.blocks.formats import FORMATS
from kernel_loader.extensions.shared.blocks.search import Grids, best_fit, best_of

gguf = pytest.importorskip("gguf")

# The error on normal weights, over their norm. Each is below that of llama.cpp's quantizer.
ERRORS = dict(q4_0=0.083, q4_1=0.071, q5_0=0.041, q5_1=0.0345, mxfp4=0.113)
ERRORS |= dict(q4_k=0.0712, q5_k=0.0355, q6_k=0.017, q8_0=0.0055)


@pytest.fixture(params=["kernel", "torch"])
def searcher(request, monkeypatch):
    def refuse(self):
        raise RefusalError(Refusal("no compiler"))

    if request.param == "torch":
        monkeypatch.setattr(kernels.BlockProducts, "build_jit", refuse)
    else:
        monkeypatch.setattr(search, "_search_in_torch", None)
    monkeypatch.setattr(kernels, "_library", functools.cache(kernels._library.__wrapped__))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def rounded(matrix, format):
    blocks = QuantizedWeight.quantize(matrix, format).to_gguf().numpy()
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()]))


@pytest.mark.parametrize("format", FORMATS)
def test_the_error_on_normal_weights(format, searcher):
    matrix = 0.02 * normal(512, 70).t()
    assert (rounded(matrix, format) - matrix).norm() < ERRORS[format] * matrix.norm()


@pytest.mark.parametrize("format", FORMATS)
def test_rows_that_have_no_usual_spread(format, searcher):
    matrix, largest = normal(11, 256), encoding._ENCODERS[format].largest
    matrix[0], matrix[1], matrix[2] = 0, 3, -3
    matrix[3], matrix[4], matrix[5, 7] = matrix[3].abs() + 5, -matrix[4].abs() - 5, 1000
    matrix[6, 32:], matrix[7] = 0, matrix[7].sign() * largest
    matrix[8:] *= torch.tensor([[1e-3], [1e-20], [1e-42]])
    matrix, found = matrix.double(), rounded(matrix, format).double()
    errors = (found - matrix).norm(dim=1)
    assert not found[0].any()
    assert (errors[1:9] < 1.5 * ERRORS[format] * matrix[1:9].norm(dim=1)).all()
    assert (errors[9:] <= matrix[9:].norm(dim=1)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_emphasis_lowers_the_error_of_its_columns_and_leaves_other_blocks(format):
    matrix, emphasis = normal(64, 512), torch.ones(512)
    emphasis[300] = 400
    plain, ours = (
        FORMATS[format].decode(encoding.encode(matrix, format, each)).flatten(1) - matrix
        for each in (None, emphasis)
    )
    assert torch.equal(ours[:, :256], plain[:, :256])
    assert ours[:, 300].norm() < (1 if format == "mxfp4" else 0.4) * plain[:, 300].norm()
    assert ours.norm() < 1.1 * plain.norm()


@pytest.mark.parametrize("format", ["q4_0", "q5_0", "mxfp4"])
def test_values_that_gguf_rounded_stay_as_they_are(format, searcher):
    kind = gguf.GGMLQuantizationType[format.upper()]
    matrix = torch.from_numpy(gguf.dequantize(gguf.quantize(normal(9, 96).numpy(), kind), kind))
    assert torch.equal(rounded(matrix, format), matrix)


def test_q8_0_has_the_bytes_of_gguf_near_every_half(isa, searcher):
    halves = torch.arange(-127, 127) + 0.5
    near = torch.cat([halves, halves.nextafter(halves * 0), halves.nextafter(halves * 2)])
    matrix = torch.cat([near[:, None].expand(-1, 31), torch.full((len(near), 1), 127)], 1)
    matrix = torch.cat([matrix, normal(40, 32) * torch.logspace(-30, 6, 40)[:, None], 0 * matrix])
    expected = gguf.quantize(matrix.numpy(), gguf.GGMLQuantizationType.Q8_0)
    weight = QuantizedWeight.quantize(matrix)
    assert torch.equal(weight._packed, QuantizedWeight.from_gguf(expected, "q8_0")._packed)
    assert torch.equal(encoding.encode(matrix, "q8_0").flatten(1), torch.from_numpy(expected))


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 99), st.integers(1, 35), st.sampled_from([16, 32]), st.booleans())
def check_against_float64(seed, count, length, has_least):
    values, weights = normal(5, length, seed=seed), normal(5, length, seed=seed + 1).abs() + 0.1
    scales = 0.3 + 0.05 * normal(5, count, seed=seed + 2)
    leasts = 0.2 * normal(5, count, seed=seed + 3) if has_least else None
    grids = Grids(scales, leasts, -8, 7)

    x, root = values.double()[:, None, :, None], weights.double().sqrt()[:, None, :, None]
    step, least = scales.double()[..., None, None], leasts[..., None, None] if has_least else 0
    codes = ((x - least) / step).round().clamp(-8, 7)
    errors = (root * (x - codes * step - least)).square().sum((2, 3))
    assert torch.equal(best_of(values, weights, grids)[:, 0], errors.argmin(1))

    terms = root * (torch.cat([codes, codes**0], -1) if has_least else codes)
    solved = torch.linalg.pinv(terms) @ (root * x)
    best = (terms @ solved - root * x).square().sum((2, 3)).argmin(1)
    found = torch.cat(best_fit(values, weights, grids)[: 1 + has_least], -1)
    torch.testing.assert_close(found, solved[range(5), best, :, 0].float(), rtol=0, atol=1e-5)


def test_the_search_finds_the_best_grid(isa, searcher):
    check_against_float64()
