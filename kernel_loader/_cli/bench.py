"""Time the loaded kernels beside torch's own, by turns in one process."""

import argparse
import itertools

from kernel_loader._cli import _options

_DEFAULT_OP, _DEFAULT_GROUP = "flash_attention", "forward"
_GPU_GROUPS = ("gpu", "gpu-backward", "gpu-host")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"ops or extensions (default: the {_DEFAULT_GROUP} group of {_DEFAULT_OP}; "
        "on cuda, every op's gpu groups)",
    )
    parser.add_argument("--all", action="store_true", help="every op and group")
    parser.add_argument("--group", action="append", help="only this group; may be repeated")
    parser.add_argument(
        "--row", action="append", help="only rows whose name contains this; may be repeated"
    )
    parser.add_argument("--list", action="store_true", help="name the rows, and time nothing")
    _options.add_dtype(parser)
    _options.add_device(parser, "cpu")
    _options.add_timing(parser, seconds=1.0)
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="one thread, timed by the CPU time it uses: steadier on a busy machine",
    )
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from kernel_loader._cli.measuring import table
    from kernel_loader._cli.measuring.measure import Result, document, measure
    from kernel_loader._cli.measuring.rows import benchmarked_ops, select_rows
    from kernel_loader._cli.measuring.timing import Stopwatch

    kind = (args.device or "cpu").partition(":")[0]
    names, groups = args.names or (benchmarked_ops() if args.all else [_DEFAULT_OP]), args.group
    if not (args.names or args.all or args.group or args.row):
        names, groups = (
            (benchmarked_ops(), _GPU_GROUPS) if kind == "cuda" else (names, [_DEFAULT_GROUP])
        )
    rows = select_rows(names, groups, args.row, args.dtype, kind)
    if args.list:
        print("\n".join(table.listing(rows)))
        return 0
    device = _options.usable_device(args.device or "cpu")
    if args.cpu_time:
        if device.type != "cpu" or (args.threads or 1) > 1:
            raise ValueError("--cpu-time times one CPU thread; leave out --device and --threads")
        args.threads = 1
    _options.apply_threads(args)

    stopwatch = Stopwatch(args.seconds, device, args.cpu_time)
    results: list[Result] = []
    if not args.json:
        print(table.heading(document([], stopwatch)), flush=True)
    for _, rows_of_table in itertools.groupby(rows, lambda row: row.table):
        first = len(results)
        for row in rows_of_table:
            _options.progress(f"[{len(results) + 1}/{len(rows)}] {row}")
            results.append(measure(row, stopwatch))
        _options.progress("")
        if not args.json:
            print("\n" + table.render(results[first:]), flush=True)
    if args.json:
        _options.print_json(document(results, stopwatch))
    else:
        print("\n" + table.legend(results))
    disagreed = any(result["mismatches"] for result in results)
    return int(disagreed or all(result["seconds"] is None for result in results))
