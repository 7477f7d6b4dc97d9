"""Against stock bfloat16, which has AMX on a Xeon: attention, BERT-base and a 1.2 B prompt.

The models have random weights. KERNEL_LOADER_ISA=avx512_bf16 times them without our `amx` builds.
"""

import argparse
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from kernel_loader import KernelLoader, record_calls
from kernel_loader._cli import _options
from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader._dispatch.text import columns, duration
from kernel_loader.extensions.ops.attention.cpu import FlashAttentionCpu
from kernel_loader.extensions.shared.products.libraries import BlockProducts
from kernel_loader.integrations.transformers import patch, quantize

Contests = Iterator[tuple[str, dict[str, Callable[[], Any]]]]

SHAPES = ((32, 128, 12, 32), (4, 512, 12, 64), (1, 1536, 6, 64), (1, 2048, 8, 128))


def attention(layers: int | None) -> Contests:
    ours = KernelLoader().load("flash_attention_cpu")
    for shape in SHAPES:
        inputs = [torch.randn(shape, dtype=torch.bfloat16) for _ in "qkv"]
        heads_first = (x.transpose(1, 2) for x in inputs)
        stock = functools.partial(scaled_dot_product_attention, *heads_first)
        yield f"attention {shape}", {"stock": stock, "ours": functools.partial(ours, *inputs)}


def variants(config: Any, layers: int | None, *shapes: tuple[int, int]) -> Contests:
    config.num_hidden_layers = layers or config.num_hidden_layers
    stock = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    models = {"stock": stock, "patch": patch(copy.deepcopy(stock))}
    models["q8_0"] = quantize(copy.deepcopy(stock))
    for shape in shapes:
        ids = torch.randint(config.vocab_size, shape)
        calls: dict[str, Any] = {name: functools.partial(m, ids) for name, m in models.items()}
        yield f"{config.model_type} {shape}", calls


def bert(layers: int | None) -> Contests:
    return variants(transformers.BertConfig(), layers, (1, 16), (16, 128))


def prompt(layers: int | None) -> Contests:
    """The layers of Llama 3.2 1B. A prompt needs only one row of the head, which is left out."""
    sizes = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, vocab_size=256)
    config = transformers.LlamaConfig.from_dict(dict(sizes, num_key_value_heads=8))
    return variants(config, layers, (1, 256))


PARTS = {"attention": attention, "bert": bert, "prompt": prompt}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--layers", type=int, help="fewer, for a quick look")
    _options.add_timing(parser, seconds=4.0)
    args = parser.parse_args()
    _options.apply_threads(args)
    for title, calls in (contest for part in args.only for contest in PARTS[part](args.layers)):
        served = {}
        for name, call in calls.items():
            with record_calls() as record:
                call()
            served[name] = " ".join(record.counts)
        times = {name: t.best for name, t in Stopwatch(args.seconds).by_turns(calls).items()}
        rows = [[n, duration(t), f"{times['stock'] / t:.2f}x", served[n]] for n, t in times.items()]
        print(f"\n{title}", *columns(rows), sep="\n", flush=True)
    for library in (FlashAttentionCpu(), BlockProducts()):
        print(library.name, "used" if library._would_load("amx") else "did not use", "amx")


if __name__ == "__main__":
    main()
