"""Calls on which torch's CUDA and MPS kernels are wrong, against stand-ins with those faults."""

import functools

import pytest
import torch

from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention.adapters import sdpa_kernel
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.support.disguise import on

SCALE = 0.125


def sound(q, k, v, mask, **options):
    q, k, v = (x.as_subclass(torch.Tensor).double() for x in (q, k, v))
    if mask is not None:
        mask = mask.as_subclass(torch.Tensor)
        mask = mask.double() if mask.is_floating_point() else mask
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)


def efficient_cuda(q, k, v, mask, **options):
    """With shared keys and values, a query alone in its block of 32 reads row 0 of the mask."""
    if mask is not None and q.shape[2] % 32 == 1 and k.stride(1) == v.stride(1) == 0:
        mask = mask.clone()
        mask[:, :, -1] = mask[:, :, 0]
    return sound(q, k, v, mask, **options)


def mps(version, q, k, v, mask, is_causal, **options):
    half, floats = q.dtype.itemsize == 2, mask is not None and mask.is_floating_point()
    decodes = q.shape[2] <= 8 and k.shape[2] >= 1024 and not is_causal and not floats
    wrong = (
        (version < (2, 12) and q.shape[3] != v.shape[3])
        or (version < (2, 13) and half and is_causal)
        or ((2, 8) <= version < (2, 11) and half and decodes)
    )
    return sound(q, k, v, mask, is_causal=is_causal, **options) + wrong


def assert_right(kind, kernel, q, k, v, mask=None, causal=False):
    exact = textbook(q.double(), k.double(), v.double(), attn_mask=mask, causal=causal, scale=SCALE)
    inputs = (None if x is None else on(kind, x) for x in (q, k, v, mask))
    out = sdpa_kernel.attend(*inputs, scale=SCALE, is_causal=causal, kernel=kernel)
    torch.testing.assert_close(out, exact)


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize(
    ("queries", "heads", "expanded"), [(33, 4, False), (65, 4, True), (11, 3, False), (1, 2, True)]
)
def test_one_key_head_with_a_mask_on_cuda(queries, heads, expanded, floats):
    draw = Draw(0, torch.float32)
    q, k, v = draw(2, queries, heads, 8), draw(2, 70, 1, 8), draw(2, 70, 1, 8)
    if expanded:
        k, v = k.expand(-1, -1, heads, -1), v.expand(-1, -1, heads, -1)
    mask = (draw if floats else draw.bools)(2, 1, queries, 70)
    assert_right("cuda", efficient_cuda, q, k, v, mask)


def test_one_key_head_without_a_mask_is_not_copied_on_cuda():
    def kernel(q, k, v, mask, **options):
        assert k.data_ptr() == x.data_ptr()
        return sound(q, k, v, mask, **options)

    draw = Draw(0, torch.float32)
    x = draw(1, 33, 1, 8)
    assert_right("cuda", kernel, draw(1, 33, 4, 8), x, x)


@pytest.mark.parametrize("minor", range(6, 14))
@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads", "value_dim", "option"),
    [
        (5, 7, 2, 4, None),
        (5, 7, 2, 12, "mask"),
        (1, 1024, 1, 8, None),
        (8, 1024, 2, 8, "mask"),
        (17, 17, 1, 8, "causal"),
    ],
)
def test_half_precision_on_mps(monkeypatch, minor, queries, keys, kv_heads, value_dim, option):
    monkeypatch.setattr(sdpa_kernel, "_TORCH", (2, minor, 0))
    draw = Draw(0, torch.bfloat16)
    q, k, v = draw(1, queries, 2, 8), draw(1, keys, kv_heads, 8), draw(1, keys, kv_heads, value_dim)
    mask = draw.bools(1, 1, queries, keys) | (torch.arange(keys) == 0) if option == "mask" else None
    assert_right("mps", functools.partial(mps, (2, minor)), q, k, v, mask, option == "causal")
