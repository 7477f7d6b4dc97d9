"""A Llama of 1.2 B random weights and BERT-base on a GPU, in bfloat16: stock, patched, quantized.

Each variant runs in a process of its own. Run it twice: the first run fills Triton's cache.
"""

import argparse
import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from kernel_loader import KernelLoader, describe, patch, quantize
from kernel_loader._dispatch.text import columns

DEVICE = "cuda"
VARIANTS: dict[str, Callable[[Any], Any]] = {
    "stock": lambda model: model,
    "compiled": lambda model: model,  # by `generate`, on a static cache
    "patch": patch,
    "q8_0": functools.partial(quantize, format="q8_0"),
    "q4_0": functools.partial(quantize, format="q4_0"),
}
LLAMA = dict(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
LLAMA |= dict(num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192)
BERT: dict[str, Any] = {}
SAMPLING = dict(do_sample=True, top_p=0.9, repetition_penalty=1.1)
PROMPT, NEW_TOKENS, LONG = 512, 48, 2048
RUNS = 8  # of which the first three learn a pass

Row = tuple[str, float]


def ms(call: Callable[[], Any], runs: int = RUNS) -> float:
    """The fastest run."""
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def built(kind: Any, config: Any, variant: str) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = kind.from_config(config, dtype=torch.bfloat16).eval()
    return VARIANTS[variant](model)


def llama_rows(variant: str) -> Iterator[Row]:
    config = transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True)
    model = built(transformers.AutoModelForCausalLM, config, variant)
    ids = torch.randint(config.vocab_size, (8, LONG), device=DEVICE)
    settings: dict[str, Any] = dict(max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
    settings |= {"cache_implementation": "static"} if variant == "compiled" else {}

    def generate(rows: int, **more: Any) -> Callable[[], Any]:
        prompt = ids[:rows, :PROMPT]
        more |= dict(settings, attention_mask=torch.ones_like(prompt), pad_token_id=0)
        return lambda: model.generate(prompt, **more)

    def train() -> None:
        model(ids[:4], labels=ids[:4], use_cache=False).loss.backward()
        model.zero_grad()

    yield "the first call, s", ms(generate(1), 1) / 1e3
    yield "ms a token, batch 1", ms(generate(1)) / NEW_TOKENS
    yield "with top_p and a penalty", ms(generate(1, **SAMPLING)) / NEW_TOKENS
    if variant == "compiled":
        return
    yield "ms a token, batch 8", ms(generate(8)) / NEW_TOKENS
    with torch.no_grad():
        yield f"a prompt of {LONG}, ms", ms(lambda: model(ids[:1], logits_to_keep=1))
    if variant != "stock":
        print(describe(model), file=sys.stderr)
    if variant in ("stock", "patch"):
        model.train()
        yield f"a training step on 4 x {LONG}, ms", ms(train)


@torch.no_grad()
def bert_rows(variant: str) -> Iterator[Row]:
    model = built(transformers.AutoModel, transformers.BertConfig(**BERT), variant)
    for rows, length in ((1, 16), (64, 256)):
        ids = torch.randint(model.config.vocab_size, (rows, length), device=DEVICE)
        mask = (torch.arange(length) < torch.linspace(length, length / 4, rows)[:, None]).long()
        call = functools.partial(model, ids, attention_mask=mask.to(DEVICE))
        yield f"BERT on {rows} x {length}, ms", ms(call)


@torch.no_grad()
def host_rows(variant: str) -> Iterator[Row]:
    """Calls so small that the host's time is all that counts."""
    gate, up = torch.randn(2, 1, 8192, dtype=torch.bfloat16, device=DEVICE)
    q, k, v = torch.randn(3, 1, 16, 8, 64, dtype=torch.bfloat16, device=DEVICE)
    heads_first = [each.transpose(1, 2) for each in (q, k, v)]
    gated, attend = map(KernelLoader().load, ("silu_and_mul", "flash_attention"))
    calls = {
        "silu_and_mul": (lambda: F.silu(gate) * up, lambda: gated(gate, up)),
        "a tiny attention": (
            lambda: F.scaled_dot_product_attention(*heads_first),
            lambda: attend(q, k, v),
        ),
    }
    for name, both in calls.items():
        call = both[variant == "patch"]
        yield f"{name}, µs", ms(lambda call=call: [call() for _ in range(1000)])


def measured(variant: str) -> dict[str, float]:
    transformers.logging.set_verbosity_error()
    parts = [llama_rows, *[bert_rows, host_rows] * (variant in ("stock", "patch"))]
    return dict(row for part in parts for row in part(variant))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    parser.add_argument("--alone", choices=VARIANTS, help="measure one here, and print JSON")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if options.alone:
        return print(json.dumps(measured(options.alone)))
    found = []
    for variant in options.variants:
        printed = subprocess.check_output([sys.executable, __file__, "--alone", variant], text=True)
        found.append(json.loads(printed.splitlines()[-1]))
    names = dict.fromkeys(name for each in found for name in each)
    rows = [[n, *(f"{each[n]:.2f}" if n in each else "" for each in found)] for n in names]
    print(*columns([[torch.cuda.get_device_name(), *options.variants], *rows]), sep="\n")


if __name__ == "__main__":
    main()
