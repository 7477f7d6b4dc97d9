"""Passes that are not replayed, and tiny calls, beside the stock code. Meant for a GPU."""

import argparse
import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from kernel_loader import KernelLoader, patch

Thunk = Callable[[], Any]
_LLAMA = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
_LLAMA |= {"num_hidden_layers": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
_TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def seconds(call: Thunk, device: str, runs: int, in_a_row: int) -> float:
    """The best run. The device is waited for only between runs."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        for _ in range(in_a_row):
            call()
        torch.zeros((), device=device).item()
        times.append(time.perf_counter() - start)
    return min(times) / in_a_row


def tiny_calls(device: str) -> Iterator[tuple[str, Thunk, Thunk]]:
    gating, attention = map(KernelLoader().load, ("silu_and_mul", "flash_attention"))
    draw = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    gate, up = draw(2, 1, 8192)
    yield "silu_and_mul, one row", lambda: F.silu(gate) * up, lambda: gating(gate, up)
    q, k, v = (draw(1, length, 4, 32) for length in (1, 16, 16))
    stock = functools.partial(
        F.scaled_dot_product_attention, *(x.transpose(1, 2) for x in (q, k, v))
    )
    yield "a tiny attention", stock, lambda: attention(q, k, v)


def train(model: Any, ids: torch.Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()


@torch.no_grad()
def prompt(model: Any, ids: torch.Tensor) -> None:
    model(ids, logits_to_keep=1)


@torch.no_grad()
def encode(model: Any, ids: torch.Tensor) -> None:
    """The rows are from full to a quarter full."""
    rows, length = ids.shape
    mask = torch.arange(length) < torch.linspace(length, length / 4, rows)[:, None]
    model(ids, attention_mask=mask.long().to(ids.device))


def passes(device: str, is_tiny: bool) -> Iterator[tuple[str, Thunk, Thunk]]:
    llama = transformers.LlamaConfig(**(_TINY if is_tiny else _LLAMA))
    bert = transformers.BertConfig(**(_TINY if is_tiny else {}))
    for auto, config, jobs in (
        (
            transformers.AutoModelForCausalLM,
            llama,
            [(prompt, 1, 2048), (train, 1, 256), (train, 4, 2048)],
        ),
        (transformers.AutoModel, bert, [(encode, 1, 16), (encode, 64, 256)]),
    ):
        with torch.device(device):
            stock = auto.from_config(config, dtype=torch.bfloat16).eval()
        models = stock, patch(copy.deepcopy(stock), replay=False)
        for job, rows, length in jobs:
            ids = torch.randint(config.vocab_size, (2, 8) if is_tiny else (rows, length)).to(device)
            theirs, ours = (functools.partial(job, model, ids) for model in models)
            yield f"{config.model_type}, {job.__name__} {rows} x {length}", theirs, ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    args = parser.parse_args()
    for name, *sides in tiny_calls(args.device):
        stock, ours = (seconds(side, args.device, 5, 200) * 1e6 for side in sides)
        print(f"{name}: stock {stock:.1f} µs, ours {ours:.1f}")
    for name, *sides in passes(args.device, args.tiny):
        stock, ours = (seconds(side, args.device, 30, 1) * 1e3 for side in sides)
        print(f"{name}: stock {stock:.2f} ms, patched {ours:.2f}")


if __name__ == "__main__":
    main()
