"""What the attention tests share."""

import torch

from kernel_loader.extensions.core.checking.accuracy import with_grad
from kernel_loader.extensions.core.checking.case import Draw
from kernel_loader.extensions.ops.attention.samples.textbook import textbook
from tests.support.conformance import samples_of


def inputs(draw, queries=20, keys=27, batch=2, heads=(4, 2), dim=8, value_dim=None):
    return {
        "q": draw(batch, queries, heads[0], dim),
        "k": draw(batch, keys, heads[1], dim),
        "v": draw(batch, keys, heads[1], value_dim or dim),
    }


def named_case(name, dtype="float32", op="flash_attention"):
    """The arguments of a conformance case, wanting its gradients."""
    (case,) = (case for case in samples_of(op).cases if case.name == name)
    return with_grad(case.arguments(dtype), case.grad)


def results(function, arguments):
    """The outputs, then the gradient of each argument that wants one."""
    outputs = function(**arguments)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    leaves = [x for x in arguments.values() if getattr(x, "requires_grad", False)]
    if not leaves:
        return outputs
    seeds = [Draw(1, out.dtype)(*out.shape) for out in outputs]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, leaves, seeds)]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def paged_textbook(q, k_cache, v_cache, block_table, seq_lens, alibi_slopes=None, **options):
    outputs = []
    for row, length in enumerate(seq_lens.tolist()):
        blocks = block_table[row, : -(-length // k_cache.shape[1])].long()
        k, v = (cache[blocks].flatten(0, 1)[None, :length] for cache in (k_cache, v_cache))
        if alibi_slopes is not None:
            options["alibi_slopes"] = alibi_slopes.expand(len(q), -1)[row]
        outputs.append(textbook(q[row, None], k, v, causal=True, **options))
    return torch.cat(outputs)
