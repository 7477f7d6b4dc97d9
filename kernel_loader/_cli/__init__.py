"""The `kernel-loader` command.

Each module here without a leading underscore is a subcommand, with `add_arguments(parser)` and
`run(args) -> int`. It imports torch only inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help")):
        words.insert(0, "report")
    args = _parser().parse_args(words)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _import_modules(args.modules)
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        if args.traceback:
            raise
        worded_for_users = isinstance(error, (ValueError, RuntimeError, OSError)) and str(error)
        text = error if worded_for_users else f"{type(error).__name__}: {error} (see --traceback)"
        print(f"kernel-loader {args.command}: error: {text}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kernel-loader", description="Inspect, build, check and time PyTorch kernels."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for _, name, is_folder in pkgutil.iter_modules(__path__):
        if not (is_folder or name.startswith("_")):
            module = importlib.import_module(f"{__name__}.{name}")
            summary = (module.__doc__ or "").partition("\n")[0]
            command = commands.add_parser(name, help=summary, description=summary)
            module.add_arguments(command)
            command.add_argument("--traceback", action="store_true", help="show errors in full")
            command.add_argument(
                "--import",
                action="append",
                default=[],
                dest="modules",
                metavar="MODULE",
                help="first import this module, which registers ops or extensions; may be repeated",
            )
            command.set_defaults(run=module.run)
    return parser


def _import_modules(names: Sequence[str]) -> None:
    if names:
        sys.path.insert(0, os.getcwd())  # as `python -m` does
    for name in names:
        importlib.import_module(name)


def _show_warning(message: Warning | str, *origin: object, **more: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
