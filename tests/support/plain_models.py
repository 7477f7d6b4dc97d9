"""Hand-written layers, and counting the calls that a patched model makes."""

import contextlib
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernel_loader import record_calls
from kernel_loader._dispatch.ops import forget

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@contextlib.contextmanager
def counted():
    """Calls by op, once the block has ended. Each kind of product counts as "linear"."""
    ops = Counter()
    with record_calls() as calls:
        yield ops
    for name, count in calls.counts.items():
        op = name.rpartition("_")[0]
        ops["linear" if op.endswith("linear") else op] += count


@pytest.fixture
def ours_first(monkeypatch):
    """Which products are fused would otherwise depend on the CPU."""
    monkeypatch.setenv("KERNEL_LOADER_PREFER", "*_cpu")
    forget()
    yield
    forget()


def randomized(model):
    """Norms start where several formulas agree, and biases at zero."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        scale = 0.7 if parameter.dim() == 1 else 0.15
        parameter.data = torch.randn(parameter.shape, generator=generator) * scale
    return model.eval()


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.ones(width)), None

    def forward(self, x):
        return F.layer_norm(x, self.gain.shape, self.gain, self.bias, 1e-5)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out, self.heads = nn.Linear(width, 3 * width), nn.Linear(width, width), 2

    def forward(self, x):
        batch, length, width = x.size()
        parts = self.qkv(x).view(batch, length, 3, self.heads, width // self.heads)
        q, k, v = parts.permute(2, 0, 3, 1, 4).unbind(0)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).contiguous().view(batch, length, width))


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.first, self.attention, self.second = Norm(width), Attention(width), Norm(width)
        up, down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.mlp = nn.Sequential(up, nn.GELU(), down, nn.Dropout(0.1))

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))
