"""Time the public call on tiny inputs, by turns with torch's, where Python is most of the cost."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from kernel_loader import KernelLoader, optim
from kernel_loader._cli import _options
from kernel_loader._cli.measuring.measure import document
from kernel_loader._cli.measuring.table import heading
from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader._dispatch.text import columns, duration
from kernel_loader.extensions.core.checking.case import Draw

Thunk = Callable[[], Any]
HEADS, HEAD_SIZE, KEYS, WIDTH = 4, 32, 16, 64
GROWN_KEYS = range(16, 80)
PARAMETERS = 300

draw = Draw(0, torch.float32)


def attention(wants_grad: bool) -> tuple[Thunk, Thunk]:
    """Each side gets the layout that it names, with no transpose in the timed call."""
    kernel = KernelLoader().load("flash_attention")
    q, k, v = (draw(1, length, HEADS, HEAD_SIZE) for length in (1, KEYS, KEYS))
    tq, tk, tv = (x.transpose(1, 2).contiguous().requires_grad_(wants_grad) for x in (q, k, v))
    q, k, v = (x.requires_grad_(wants_grad) for x in (q, k, v))
    torch.testing.assert_close(
        kernel(q, k, v), F.scaled_dot_product_attention(tq, tk, tv).transpose(1, 2)
    )
    return lambda: kernel(q, k, v), lambda: F.scaled_dot_product_attention(tq, tk, tv)


def rms_norm() -> tuple[Thunk, Thunk]:
    kernel, x, weight, shape = (
        KernelLoader().load("rms_norm"),
        draw(1, WIDTH),
        draw(WIDTH),
        (WIDTH,),
    )
    torch.testing.assert_close(kernel(x, weight, 1e-6), F.rms_norm(x, shape, weight, 1e-6))
    return lambda: kernel(x, weight, 1e-6), lambda: F.rms_norm(x, shape, weight, 1e-6)


def linear() -> tuple[Thunk, Thunk]:
    kernel, x, weight = KernelLoader().load("linear"), draw(1, WIDTH), draw(WIDTH, WIDTH)
    torch.testing.assert_close(kernel(x, weight), F.linear(x, weight))
    return lambda: kernel(x, weight), lambda: F.linear(x, weight)


def growing_cache() -> tuple[Thunk, Thunk]:
    """The same lengths on both sides: each met for the first time, and each met before.

    The first side forgets its plans, and so pays for one in each pass.
    """
    q = draw(1, 1, HEADS, HEAD_SIZE)
    caches = [[draw(1, HEADS, n, HEAD_SIZE).transpose(1, 2) for _ in "kv"] for n in GROWN_KEYS]

    def decode(kernel: Any, forget: bool) -> None:
        if forget:
            kernel._plans.clear()
        for k, v in caches:
            kernel(q, k, v)

    new, known = (KernelLoader().load("flash_attention") for _ in range(2))
    return functools.partial(decode, new, True), functools.partial(decode, known, False)


def parameters() -> list[torch.Tensor]:
    params: list[torch.Tensor] = [torch.nn.Parameter(draw(4, 4)) for _ in range(PARAMETERS)]
    for param in params:
        param.grad = draw(4, 4)
    return params


def optimizer_step(name: str, groups: int, **settings: float) -> tuple[Thunk, Thunk]:
    def step_of(kind: Any) -> Thunk:
        params = parameters()
        split = [{"params": params[start::groups]} for start in range(groups)]
        step: Thunk = kind(split, fused=True, **settings).step
        step(), step()  # the first makes the state, and the second is checked in full
        return step

    return step_of(getattr(optim, f"Fused{name}")), step_of(getattr(torch.optim, name))


def clipping() -> tuple[Thunk, Thunk]:
    """With a limit of 0, no call can leave out the scaling."""
    ours, theirs = parameters(), parameters()
    return (
        lambda: optim.clip_grad_norm_(ours, 0.0),
        lambda: torch.nn.utils.clip_grad_norm_(theirs, 0.0, foreach=True),
    )


def rows(stopwatch: Stopwatch) -> Iterator[dict[str, Any]]:
    contests = {
        f"attention, one query and {KEYS} keys": (attention(False), 1),
        "the same, needing a gradient": (attention(True), 1),
        "rms_norm, one row": (rms_norm(), 1),
        "linear, one row": (linear(), 1),
        "attention, new key lengths over known ones": (growing_cache(), len(GROWN_KEYS)),
        f"AdamW's step, {PARAMETERS} tensors": (optimizer_step("AdamW", 1), 1),
        "the same, in two groups": (optimizer_step("AdamW", 2), 1),
        f"SGD's step, {PARAMETERS} tensors": (optimizer_step("SGD", 1, momentum=0.9), 1),
        f"clip_grad_norm_, {PARAMETERS} tensors": (clipping(), 1),
    }
    for name, (sides, calls) in contests.items():
        for side in sides:
            side()
        ours, other = (t.best / calls for t in stopwatch.by_turns(dict(enumerate(sides))).values())
        yield {"row": name, "seconds": ours, "other_seconds": other, "ratio": ours / other}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    _options.add_timing(parser, seconds=2.0)
    _options.add_json(parser)
    args = parser.parse_args()
    _options.apply_threads(args)
    stopwatch = Stopwatch(args.seconds)
    found, about = list(rows(stopwatch)), document([], stopwatch)
    if args.json:
        _options.print_json(about | {"rows": found})
        return
    table = [
        [
            row["row"],
            duration(row["seconds"]),
            duration(row["other_seconds"]),
            f"{row['ratio']:.2f}",
        ]
        for row in found
    ]
    print(heading(about), *columns([["call", "ours", "torch's", "ratio"], *table]), sep="\n")


if __name__ == "__main__":
    main()
