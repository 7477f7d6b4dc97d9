"""MiniLM and whisper-tiny in q8_0, beside the int8 of ONNX Runtime and of CTranslate2.

MiniLM needs `sentence-transformers` and `onnxruntime`, and whisper-tiny needs `ctranslate2`. The
rivals take turns, and each one's best time counts. Tokenizing is left out on both sides.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from patched_models import MINILM, WHISPER, load, tokens
from small_models import PAUSE, onnx_int8
from torch import Tensor

from kernel_loader import quantize
from kernel_loader._cli import _options
from kernel_loader._cli.measuring.timing import Stopwatch
from kernel_loader._dispatch.text import columns, duration

Contests = Iterator[tuple[str, str, Callable[[], Any], Callable[[], Any]]]  # ours, then the rival

MIXED_LENGTHS = [8 + place**3 // 250 for place in range(32)]  # up to 127; most are short
NEW_TOKENS = 80
WARM_UP_CALLS = 8  # enough for a pass to be recorded


def sentences(lengths: list[int]) -> dict[str, Tensor]:
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = tokens(MINILM, *mask.shape) * mask
    return dict(input_ids=ids, attention_mask=mask, token_type_ids=torch.zeros_like(ids))


def pooled(run: Callable[[], Any], mask: Any) -> Any:
    sums = (mask[:, None] @ run()[0])[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def minilm() -> Contests:
    from sentence_transformers import SentenceTransformer

    model = quantize(SentenceTransformer(MINILM, device="cpu"))
    query = sentences([12])
    encoder = functools.partial(model[0].model, **query)
    yield "MiniLM, one query", "ONNX Runtime", encoder, onnx_int8(query)

    given = sentences(MIXED_LENGTHS)
    model.preprocess = lambda *_, **__: dict(given)
    ours = functools.partial(model.encode, [""] * len(MIXED_LENGTHS))
    theirs = functools.partial(pooled, onnx_int8(given), given["attention_mask"].float().numpy())
    least = (ours() @ theirs().T).max(1).min()  # `encode` may reorder texts of equal length
    yield f"MiniLM, 32 sentences, pooled (least cosine {least:.3f})", "ONNX Runtime", ours, theirs


def whisper() -> Contests:
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        converter = ctranslate2.converters.TransformersConverter(WHISPER)
        converter.convert(folder, quantization="int8", force=True)
        threads = torch.get_num_threads()
        rival = ctranslate2.models.Whisper(folder, compute_type="int8", intra_threads=threads)
    model = quantize(load(WHISPER, transformers.WhisperForConditionalGeneration))
    sound = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    theirs = functools.partial(
        rival.generate,
        ctranslate2.StorageView.from_array(sound.numpy()),
        [["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]],
        beam_size=1,
        max_length=2 * NEW_TOKENS,  # it generates half of this at most
        suppress_tokens=[model.config.eos_token_id],
    )
    count = len(theirs()[0].sequences_ids[0])
    options = dict(language="en", task="transcribe", min_new_tokens=count, max_new_tokens=count)
    ours = functools.partial(model.generate, sound, **options)
    yield f"whisper-tiny, {count} tokens", "CTranslate2", ours, theirs


PARTS = {"minilm": minilm, "whisper": whisper}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    _options.add_timing(parser, seconds=10.0)
    args = parser.parse_args()
    _options.apply_threads(args)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    rows = [["job", "rival", "ours", "theirs", "speedup"]]
    for title, rival, ours, theirs in (each for part in args.only for each in PARTS[part]()):
        for call in (theirs, *[ours] * WARM_UP_CALLS):
            call()
        times = Stopwatch(args.seconds, pause=PAUSE).by_turns({"ours": ours, "theirs": theirs})
        our, their = times["ours"].best, times["theirs"].best
        rows.append([title, rival, duration(our), duration(their), f"{their / our:.2f}x"])
    print(f"threads: {torch.get_num_threads()}", *columns(rows, left=2), sep="\n")


if __name__ == "__main__":
    main()
