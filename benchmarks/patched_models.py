"""Real models with and without `patch(model)`, in float32, and a short fine-tune of each kind.

Run as `python benchmarks/patched_models.py [--json]`; it downloads three small models.
The stock and the patched model take turns, so that a busy moment costs both alike.
"""

import argparse
import copy
import json
import pydoc_data.topics
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from kernel_loader.integrations.transformers import patch
from kernel_loader.optim import FusedAdamW

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
Row = dict[str, Any]


def load(name: str, auto_class: Any = transformers.AutoModel) -> Any:
    return auto_class.from_pretrained(name, dtype=torch.float32)


def tokens(name: str, rows: int, length: int) -> Tensor:
    """English text that every Python has: its own reference manual."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[: 10 * rows * length]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    return torch.tensor(ids[: rows * length]).view(rows, length)


def by_turns(calls: Mapping[str, Callable[[int], Any]], turns: int) -> tuple[Row, Row]:
    """Each call's seconds and results, turn by turn. Who goes first alternates."""
    seconds: Row = {name: [] for name in calls}
    results: Row = {name: [] for name in calls}
    for turn in range(turns):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            results[name].append(calls[name](turn))
            seconds[name].append(time.perf_counter() - start)
    return seconds, results


def inference(label: str, stock: Any, turns: int, **inputs: Any) -> Row:
    def call(model: Any) -> Callable[[int], Tensor]:
        return lambda _: model(**inputs)[0]

    with torch.inference_mode():
        calls = {"stock": call(stock), "patched": call(patch(copy.deepcopy(stock)))}
        seconds, outputs = by_turns(calls, 1 + turns)
    times = {name: statistics.median(found[1:]) for name, found in seconds.items()}
    difference = (outputs["stock"][0] - outputs["patched"][0]).abs().max()
    return row(label, times, float(difference))


def fine_tune(steps: int, length: int) -> Row:
    """The stock model with torch's default AdamW, and the patched one with FusedAdamW."""
    stock = load(SMOLLM, transformers.AutoModelForCausalLM).train()
    batches = tokens(SMOLLM, steps, length)[:, None]

    def trainer(model: Any, optimizer_class: Any) -> Callable[[int], float]:
        optimizer = optimizer_class(model.parameters(), lr=5e-5, weight_decay=0.01)

        def step(turn: int) -> float:
            loss = model(batches[turn], labels=batches[turn], use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return float(loss.detach())

        return step

    tiny = {"num_hidden_layers": 1, "vocab_size": stock.config.vocab_size, "hidden_size": 64}
    warm_up = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny, intermediate_size=64))
    trainer(patch(warm_up), FusedAdamW)(0)  # so that no kernel compiles during a timed step
    calls = {
        "stock": trainer(stock, torch.optim.AdamW),
        "patched": trainer(patch(copy.deepcopy(stock)), FusedAdamW),
    }
    seconds, losses = by_turns(calls, steps)
    times = {name: sum(found) for name, found in seconds.items()}
    difference = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    label = f"SmolLM2 fine-tune, {steps} steps of {length} tokens"
    return row(label, times, difference) | {"losses": losses}


def row(label: str, seconds: Mapping[str, float], difference: float) -> Row:
    return {
        "workload": label,
        "stock_seconds": seconds["stock"],
        "patched_seconds": seconds["patched"],
        "speedup": seconds["stock"] / seconds["patched"],
        "largest_difference": difference,
    }


def run(only: list[str], turns: int, steps: int, length: int) -> Iterator[Row]:
    if "minilm" in only:
        yield inference("MiniLM 32 x 256", load(MINILM), turns, input_ids=tokens(MINILM, 32, 256))
    if "whisper" in only:
        sound = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
        yield inference("whisper-tiny encoder", load(WHISPER).encoder, turns, input_features=sound)
    if "prefill" in only:
        model, ids = load(SMOLLM, transformers.AutoModelForCausalLM), tokens(SMOLLM, 1, 2048)
        yield inference("SmolLM2 prefill 2048", model, turns, input_ids=ids, logits_to_keep=1)
    if "fine-tune" in only:
        yield fine_tune(steps, length)


def main() -> None:
    workloads = ["minilm", "whisper", "prefill", "fine-tune"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--only", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--turns", type=int, default=3, help="timed passes of each model")
    parser.add_argument("--steps", type=int, default=20, help="steps of the fine-tune")
    parser.add_argument("--length", type=int, default=128, help="tokens in each step")
    options = parser.parse_args()
    if min(options.turns, options.steps, options.length - 1) < 1:
        parser.error("--turns and --steps must be at least 1, and --length at least 2")
    transformers.logging.disable_progress_bar()
    rows = run(options.only, options.turns, options.steps, options.length)
    if options.json:
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        print(json.dumps({**versions, "threads": torch.get_num_threads(), "rows": list(rows)}))
        return
    print("| workload | stock, s | patched, s | speed-up | largest difference |")
    print("|---|---|---|---|---|")
    for found in rows:
        print("| {} | {:.3f} | {:.3f} | {:.2f} | {:.1e} |".format(*found.values()), flush=True)


if __name__ == "__main__":
    main()
