"""Language models in transformers on our kernels, beside builds of llama.cpp.

Needs the `gguf` package, and each rival's `llama-bench`, built for this CPU. All take turns, and
each one's best rate counts. Ours goes through `generate`, so it includes choosing the tokens.
The mixture has its published weights, and the others random ones. All but the Llamas reach the
rivals through llama.cpp's own converter, whose files are kept.
"""

import argparse
import json
import math
import shlex
import subprocess
import sys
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

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LLAMA = dict(model_type="llama", max_position_embeddings=8192)
SIZES: dict[str, dict[str, Any]] = {
    "135M": dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
    | dict(num_attention_heads=9, num_key_value_heads=3, **LLAMA),
    "1B": dict(vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    | dict(num_attention_heads=32, num_key_value_heads=8, **LLAMA),
    # The shapes of Qwen3.5-0.8B and of granite-4.0-h-1b.
    "qwen3.5": dict(model_type="qwen3_5_text", vocab_size=248320, hidden_size=1024, head_dim=256)
    | dict(intermediate_size=3584, num_hidden_layers=24, num_attention_heads=8)
    | dict(num_key_value_heads=2, linear_num_key_heads=16, linear_num_value_heads=16),
    "granite4": dict(model_type="granitemoehybrid", vocab_size=100352, hidden_size=1536)
    | dict(intermediate_size=4096, shared_intermediate_size=4096, num_hidden_layers=40)
    | dict(num_attention_heads=12, num_key_value_heads=4, position_embedding_type="nope")
    | dict(num_local_experts=0, num_experts_per_tok=0)
    | dict(mamba_n_heads=48, mamba_d_head=64, mamba_d_state=128),
}
PROMPT, NEW_TOKENS, BATCH = 256, 32, 8
DISTINCT_ROWS = 64  # of each matrix; drawing all would take longer than timing them
# Runs the converter without joining Qwen3.5's projections, which ik_llama.cpp could not load.
PROJECTIONS_APART = """import os, runpy, sys
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
import conversion.qwen
conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
runpy.run_path(sys.argv[0], run_name="__main__")"""


def float_model(size: str, dtype: torch.dtype, layers: int | None) -> Any:
    settings: dict[str, Any] = {"num_hidden_layers": layers} if layers else {}
    if size == "mixture":
        return transformers.AutoModelForCausalLM.from_pretrained(MIXTURE, dtype=dtype, **settings)
    settings = SIZES[size] | settings
    if size == "granite4":
        numbers = range(settings["num_hidden_layers"])
        settings["layer_types"] = ["attention" if i % 10 == 5 else "mamba" for i in numbers]
    config = transformers.AutoConfig.for_model(**settings, tie_word_embeddings=True)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.fill_(1)
        else:
            count = math.gcd(len(weight), DISTINCT_ROWS)
            rows = torch.randn(count, *weight.shape[1:]) * 0.02
            weight.data.unflatten(0, (-1, count)).copy_(rows)
    return model.eval()


def converted(model: Any, format: str, args: argparse.Namespace, apart: bool = False) -> Path:
    """The converter needs a tokenizer, which `llama-bench` never uses. Any will do."""
    name = f"{args.size}-{model.config.num_hidden_layers}-{format}{'-apart' * apart}.gguf"
    path: Path = args.files / name
    if path.exists():
        return path
    if not args.llama_cpp or format not in ("bf16", "q8_0"):
        raise SystemExit(f"{path} is missing; --llama-cpp makes it in bf16 or q8_0")
    args.files.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.files) as folder:
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MIXTURE).save_pretrained(folder)
        converter, made = args.llama_cpp / "convert_hf_to_gguf.py", Path(folder, path.name)
        python = [sys.executable, *["-c", PROJECTIONS_APART] * apart]
        words = [*python, converter, folder, "--outtype", format, "--outfile", made]
        if args.size == "qwen3.5":
            words.append("--no-mtp")
        elif args.size == "granite4":  # it knows attention by its published name alone
            config = Path(folder, "config.json")
            config.write_text(config.read_text().replace('"full_attention"', '"attention"'))
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-2000:])
        return made.rename(path)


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


def their_rates(command: str, paths: list[Path], depth: int) -> list[float]:
    """On the first file that it can load."""
    path = paths[0]

    def run(*flags: object) -> str:
        words = [*shlex.split(command), *map(str, flags)]
        return subprocess.run(words, capture_output=True, text=True).stdout

    def rates(*flags: object) -> list[float]:
        out = run("-m", path, "-t", torch.get_num_threads(), "-r", 1, "-o", "json", *flags)
        if "samples_ts" not in out:  # it cannot load this architecture
            return []
        return [max(test["samples_ts"]) for test in json.loads(out[out.index("[\n") :])]

    found = rates("-p", PROMPT, "-n", NEW_TOKENS)
    if not found:
        return (
            their_rates(command, paths[1:], depth) if paths[1:] else [math.nan] * (2 + bool(depth))
        )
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


def bytes_of(model: Any) -> int:
    tensors = {t.data_ptr(): t for t in (*model.parameters(), *model.buffers()) if t.numel()}
    return sum(tensor.nbytes for tensor in tensors.values())


def compare(format: str, args: argparse.Namespace) -> list[list[str]]:
    model = float_model(
        args.size, torch.bfloat16 if format == "bf16" else torch.float32, args.layers
    )
    float_bytes = 2 * model.num_parameters()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "model.gguf")]
        if args.rivals and model.config.model_type == "llama":
            write_gguf(paths[0], model, format)
        elif args.rivals:
            ways = (False, True) if args.size == "qwen3.5" else (False,)
            paths = [converted(model, format, args, apart) for apart in ways]
        model = patch(model) if format == "bf16" else quantize(model, format)
        seconds_to_generate(model, (1, 2), 8)
        turns = [
            [
                our_rates(model, args.depth),
                *(their_rates(c, paths, args.depth) for c in args.rivals),
            ]
            for _ in range(args.turns)
        ]
    ours, *theirs = best = np.max(turns, axis=0)
    names = [f"{format}: ours", *(command[-40:] for command in args.rivals)]
    rows = [[name, *(f"{x:.1f}" for x in rates)] for name, rates in zip(names, best, strict=True)]
    if theirs:
        rows.append(["over the best", *(f"{x:.2f}x" for x in ours / np.nanmax(theirs, axis=0))])
    blanks = [""] * bool(args.depth)
    if format != "bf16":
        rows.append(["bytes over bfloat16's", f"{bytes_of(model) / float_bytes:.3f}", "", *blanks])
    if args.batch:
        sampling = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}
        rate = max(steps_a_second(model, (BATCH, 1), **sampling) for _ in range(args.turns))
        rows.append([f"a step of {BATCH}, over one's time", "", f"{ours[1] / rate:.2f}", *blanks])
    return rows


def main() -> None:
    formats = ["bf16", "q8_0", "q4_0"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rivals", nargs="*", help='such as "ik/llama-bench -rtr 1"')
    parser.add_argument("--size", choices=[*SIZES, "mixture"], default="1B")
    parser.add_argument("--layers", type=int, help="keep only this many")
    parser.add_argument("--llama-cpp", type=Path, help="its source, for the converter")
    files = Path(tempfile.gettempdir(), "kernel-loader-gguf")
    parser.add_argument("--files", type=Path, default=files, help="where converted files are kept")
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
