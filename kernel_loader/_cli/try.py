"""Time a model as it is, patched and quantized, to see whether we help on this machine."""

import argparse
import importlib.util

from kernel_loader._cli import _options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, folder or GGUF file")
    parser.add_argument("--format", default="q8_0", help="for quantize (default: %(default)s)")
    parser.add_argument(
        "--dtype", choices=_options.DTYPES, default="auto", help="(default: the model's own)"
    )
    _options.add_device(parser, "the first GPU, or else the CPU")
    _options.add_timing(parser, seconds=2.0)


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("transformers") is None:
        raise RuntimeError("it needs transformers; run: pip install transformers")
    from kernel_loader._cli.measuring.models import compare

    _options.apply_threads(args)
    device = _options.chosen_devices(args.device)[:2][-1]
    print("\n".join(compare(args.model, args.dtype, args.format, device, args.seconds)))
    return 0
