"""Show this machine and each op's extensions, for a bug report (the default)."""

import argparse
import contextlib
import sys

from kernel_loader._cli import _options
from kernel_loader._dispatch.text import wants_colour


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="ops or extensions (default: all)")
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from kernel_loader._dispatch.report.facts import gather, narrowed
    from kernel_loader._dispatch.report.text import render

    with contextlib.redirect_stdout(sys.stderr):  # plugins and vendor packages may print
        facts = gather()
        if args.names:
            from kernel_loader._dispatch.loader import resolve

            facts = narrowed(facts, [resolve(name)[0] for name in args.names])
    if args.json:
        _options.print_json(facts)
    else:
        print(render(facts, wants_colour()))
    return 0
