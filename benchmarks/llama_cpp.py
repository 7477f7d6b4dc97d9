"""Llamas of random weights in transformers on our kernels, beside builds of llama.cpp.

Needs the `gguf` package, and each rival's `llama-bench`, built for this CPU. All take turns, and
each one's best rate counts. Ours goes through `generate`, so it includes choosing the tokens.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from transformers.initialization import no_init_weights

from kernel_loader import patch, quantize
from kernel_loader._dispatch.text import columns

SIZES = {
    "135M": dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
    | dict(num_attention_heads=9, num_key_value_heads=3),
    "1B": dict(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    | dict(num_attention_heads=32, num_key_value_heads=8),
}
PROMPT, NEW_TOKENS, BATCH = 256, 32, 8
DISTINCT_ROWS = 64  # of each matrix; drawing all would take longer than timing them


def random_model(size: str, dtype: torch.dtype) -> Any:
    config = transformers.LlamaConfig(
        **SIZES[size], tie_word_embeddings=True, max_position_embeddings=8192
    )
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.fill_(1)
        else:
            rows = torch.randn(DISTINCT_ROWS, weight.shape[1]) * 0.02
            weight.data.unflatten(0, (-1, DISTINCT_ROWS)).copy_(rows)
    return model.eval()


def write_gguf(path: Path, model: Any, format: str) -> None:
    config = model.config
    kind, writer = gguf.GGMLQuantizationType[format.upper()], gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for ours, weight in model.named_parameters():
        name = names.get_name(ours, (".weight",))
        if weight.dim() == 1:
            writer.add_tensor(name, weight.detach().float().numpy())
        else:
            blocks = gguf.quantize(weight[:DISTINCT_ROWS].detach().float().numpy(), kind)
            writer.add_tensor(
                name, np.tile(blocks, (len(weight) // DISTINCT_ROWS, 1)), raw_dtype=kind
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_rates(command: str, path: Path, depth: int) -> list[float]:
    def run(*flags: object) -> str:
        words = [*shlex.split(command), *map(str, flags)]
        return subprocess.run(words, capture_output=True, text=True).stdout

    def rates(*flags: object) -> list[float]:
        out = run("-m", path, "-t", torch.get_num_threads(), "-r", 1, "-o", "json", *flags)
        return [max(test["samples_ts"]) for test in json.loads(out[out.index("[\n") :])]

    found = rates("-p", PROMPT, "-n", NEW_TOKENS)
    if depth and "-gp " in run("-h"):  # as ik_llama.cpp spells it
        return found + rates("-p", 0, "-n", 0, "-gp", f"{depth},{NEW_TOKENS}")
    return found + (rates("-p", 0, "-n", NEW_TOKENS, "-d", depth) if depth else [])


class Clock(transformers.generation.BaseStreamer):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.ticks.append(time.perf_counter())

    def end(self) -> None:
        pass


def seconds_to_generate(model: Any, shape: tuple[int, int], new_tokens: int, **given: Any) -> float:
    ids, start = torch.randint(3, 1000, shape), time.perf_counter()
    settings = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False}
    model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings | given)
    return time.perf_counter() - start


def steps_a_second(model: Any, shape: tuple[int, int], **given: Any) -> float:
    """After the prompt."""
    seconds_to_generate(model, shape, NEW_TOKENS + 1, streamer=(clock := Clock()), **given)
    return NEW_TOKENS / (clock.ticks[-1] - clock.ticks[1])


def our_rates(model: Any, depth: int) -> list[float]:
    prompt = PROMPT / seconds_to_generate(model, (1, PROMPT), 1)
    decoding = NEW_TOKENS / seconds_to_generate(model, (1, 1), NEW_TOKENS)
    return [prompt, decoding, *([steps_a_second(model, (1, depth))] if depth else [])]


def compare(format: str, args: argparse.Namespace) -> list[list[str]]:
    model = random_model(args.size, torch.bfloat16 if format == "bf16" else torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder, "model.gguf"), model, format)
        model = patch(model) if format == "bf16" else quantize(model, format)
        seconds_to_generate(model, (1, 2), 8)
        turns = [
            [our_rates(model, args.depth), *(their_rates(c, path, args.depth) for c in args.rivals)]
            for _ in range(args.turns)
        ]
    ours, *theirs = best = np.max(turns, axis=0)
    names = [f"{format}: ours", *(command[-40:] for command in args.rivals)]
    rows = [[name, *(f"{x:.1f}" for x in rates)] for name, rates in zip(names, best, strict=True)]
    if theirs:
        rows.append(["over the best", *(f"{x:.2f}x" for x in ours / np.max(theirs, axis=0))])
    if args.batch:
        sampling = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}
        rate = max(steps_a_second(model, (BATCH, 1), **sampling) for _ in range(args.turns))
        blanks = [""] * bool(args.depth)
        rows.append([f"a step of {BATCH}, over one's time", "", f"{ours[1] / rate:.2f}", *blanks])
    return rows


def main() -> None:
    formats = ["bf16", "q8_0", "q4_0"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rivals", nargs="*", help='such as "ik/llama-bench -rtr 1"')
    parser.add_argument("--size", choices=SIZES, default="1B")
    parser.add_argument("--only", nargs="+", choices=formats, default=formats)
    parser.add_argument("--depth", type=int, default=0, help="also decode after this many tokens")
    parser.add_argument("--batch", action="store_true", help=f"also sample {BATCH} sequences")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    rows = [row for format in args.only for row in compare(format, args)]
    titles = ["tokens/s", "prompt", "decoding", *[f"after {args.depth}"] * bool(args.depth)]
    print(f"threads: {torch.get_num_threads()}", *columns([titles, *rows]), sep="\n")


if __name__ == "__main__":
    main()
