"""Train a small GPT twice on the same batches, with our attention and with torch's SDPA.

python examples/train_gpt.py [--steps 200] [--bfloat16] [--text FILE]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kernel_loader import KernelLoader

BATCH, HEADS, HEAD_SIZE, LAYERS, BYTES = 4, 4, 16, 2, 256
WIDTH = HEADS * HEAD_SIZE

Attention = Callable[..., Tensor]


def torch_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(2)
        x = x + self.mix(self.attention(q, k, v, causal=True).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """Predicts the next byte."""

    def __init__(self, attention: Attention, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.position = nn.Parameter(torch.randn(length, WIDTH))
        self.blocks = nn.Sequential(*(Block(attention) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(tokens) + self.position))


def train(
    attention: Attention, text: bytes, steps: int, length: int, bfloat16: bool = False
) -> list[float]:
    """The loss at each step. Every run has the same first weights and the same batches."""
    torch.manual_seed(0)
    model = Gpt(attention, length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    windows = torch.tensor(list(text)).unfold(0, length + 1, 1)
    losses = []
    for starts in torch.randint(len(windows), (steps, BATCH)):
        batch = windows[starts]
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=512, help="bytes of context")
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    parser.add_argument(
        "--text", type=Path, default=Path(argparse.__file__), help="default: Python's argparse.py"
    )
    options = parser.parse_args(argv)
    try:
        text = options.text.read_bytes()
    except OSError as error:
        parser.error(f"--text: {error}")
    if options.steps < 1 or not 0 < options.length < len(text):
        parser.error(f"--steps must be at least 1, and --length from 1 to {len(text) - 1}")

    attentions = {"flash_attention_cpu": KernelLoader().load("flash_attention_cpu")}
    attentions["torch SDPA"] = torch_attention
    curves, seconds = [], []
    for attention in attentions.values():
        train(attention, text, 1, options.length, options.bfloat16)  # warms up
        start = time.perf_counter()
        curves.append(train(attention, text, options.steps, options.length, options.bfloat16))
        seconds.append(time.perf_counter() - start)

    print(f"{'step':>7}", *(f"{name:>20}" for name in attentions))
    for step in sorted({*range(0, options.steps, max(options.steps // 10, 1)), options.steps - 1}):
        print(f"{step + 1:7}", *(f"{curve[step]:20.5f}" for curve in curves))
    print("seconds", *(f"{taken:20.1f}" for taken in seconds))
    gap = max(abs(ours - theirs) for ours, theirs in zip(*curves, strict=True))
    print(f"largest difference in loss: {gap:.1e}")


if __name__ == "__main__":
    main()
