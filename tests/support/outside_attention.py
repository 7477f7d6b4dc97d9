"""Attention as another package would register it, for the tests of the command line."""

import time

import torch

from kernel_loader import Extension, KernelLoader


def attend(q, k, v, scale=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.ops.aten.scaled_dot_product_attention(q, k, v, scale=scale)
    return out.transpose(1, 2)


def slow(q, k, v):
    time.sleep(0.03)
    return attend(q, k, v)


def wrongly_scaled(q, k, v):
    return attend(q, k, v, scale=1.0)


def quadratic(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def register(backend, function=attend, priority=100, **members):
    """An extension for calls with no options. `members` override its attributes and methods."""
    name = f"flash_attention_{backend}"
    facts = {"name": name, "priority": priority, "features": (), "load": lambda self: function}
    KernelLoader.register_extension(type("Outside", (Extension,), facts | members))
    return name


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail
