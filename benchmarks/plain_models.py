"""Plain torch models with random weights: patched and quantized, over stock float32.

The ViT needs timm, and is left out without it.
"""

import argparse
import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kernel_loader import patch, quantize
from kernel_loader._cli import _options
from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader._dispatch.text import columns, duration

Workload = tuple[str, nn.Module, Tensor]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.qkv, self.out, self.heads = nn.Linear(width, 3 * width), nn.Linear(width, width), heads

    def forward(self, x: Tensor) -> Any:
        batch, length, width = x.shape
        parts = self.qkv(x).view(batch, length, 3, self.heads, width // self.heads)
        q, k, v = parts.permute(2, 0, 3, 1, 4).unbind(0)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Any:
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Gpt(nn.Module):
    """In the manner of nanoGPT, which gives only the last token's logits in inference."""

    def __init__(self, width: int = 384, heads: int = 6, depth: int = 6, words: int = 8192) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)

    def forward(self, ids: Tensor) -> Any:
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        return self.head(self.norm(self.blocks(x))[:, -1:])


def gpt() -> Workload:
    return "a GPT of 6 x 384, 512 tokens", Gpt(), torch.randint(8192, (1, 512))


def encoder() -> Workload:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6)
    return "nn.TransformerEncoder of 6 x 512, 4 x 128 tokens", model, torch.randn(4, 128, 512)


def vit() -> Workload:
    model = importlib.import_module("timm").create_model("vit_small_patch16_224")
    return "timm's ViT-small, one image", model, torch.randn(1, 3, 224, 224)


WORKLOADS: dict[str, Callable[[], Workload]] = {"gpt": gpt, "encoder": encoder, "vit": vit}


def main() -> None:
    usual = [name for name in WORKLOADS if name != "vit" or importlib.util.find_spec("timm")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=usual)
    _options.add_timing(parser, seconds=8.0)
    args = parser.parse_args()
    _options.apply_threads(args)
    for name in args.only:
        torch.manual_seed(0)
        title, stock, x = WORKLOADS[name]()
        models = {"stock": stock.eval(), "patch": patch(copy.deepcopy(stock))}
        models["q8_0"] = quantize(copy.deepcopy(stock))
        calls = {name: functools.partial(model, x) for name, model in models.items()}
        with torch.inference_mode():
            outs = {name: call() for name, call in calls.items()}
            times = {name: t.best for name, t in Stopwatch(args.seconds).by_turns(calls).items()}
        errors = {n: (out - outs["stock"]).norm() / outs["stock"].norm() for n, out in outs.items()}
        rows = [
            [name, duration(t), f"{times['stock'] / t:.2f}x", f"error {errors[name]:.1e}"]
            for name, t in times.items()
        ]
        print(f"\n{title}", *columns(rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
