"""Time each op's extensions on this machine, so that the loader ranks them by speed."""

import argparse
import errno
import os
import sys
from typing import TYPE_CHECKING

from kernel_loader._cli import _options

if TYPE_CHECKING:
    from kernel_loader._dispatch.tuning.evidence import Measurement

_PATIENCE_SECONDS = 1.0  # calls this long are steady enough to time once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="ops to tune (default: all)")
    _options.add_dtype(parser)
    _options.add_device(parser, "the CPU and each kind of accelerator")
    _options.add_timing(parser, seconds=0.05)
    parser.add_argument("--forget", action="store_true", help="delete this machine's times")


def run(args: argparse.Namespace) -> int:
    from kernel_loader._dispatch.report.facts import tuned_classes
    from kernel_loader._dispatch.report.text import tuning_lines
    from kernel_loader._dispatch.tuning import store
    from kernel_loader._dispatch.tuning.evidence import Tuning

    if args.forget:
        if args.ops or args.dtype or args.device:
            raise ValueError("--forget deletes all times; it takes no op, --dtype or --device")
        paths, folder = " and ".join(store.forget()), store.tuning_folder()
        print(f"deleted {paths}" if paths else f"no times of this machine in {folder}")
        return 0
    ops = _chosen_ops(args.ops)
    _check_writable(store.tuning_folder())
    _options.apply_threads(args)
    tuning = Tuning(_measure_and_save(ops, args))
    for op in ops:
        lines = tuning_lines(tuned_classes(tuning, op))
        print("\n".join([op, *(lines or ["  nothing to choose between"])]))
    print(f"\nstored in {store.own_path()}" if tuning.measurements else "\nnothing was measured")
    return 0


def _chosen_ops(names: list[str]) -> list[str]:
    from kernel_loader._dispatch.loader import resolve
    from kernel_loader._dispatch.registry import REGISTRY

    for name in names:
        if (op := resolve(name)[0]) not in REGISTRY.declarations():
            raise ValueError(
                f"{name} is not declared with kernel_loader.Op, so has no sample calls"
            )
        if op != name:
            raise ValueError(f"{name} is an extension; tune compares those of an op, such as {op}")
    return list(dict.fromkeys(names or REGISTRY.declarations()))


def _check_writable(folder: str) -> None:
    """Before minutes of timing, not after."""
    from kernel_loader.op_builder.store import make_folder

    try:
        make_folder(folder)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        fix = "set KERNEL_LOADER_CACHE to a writable folder"
        raise OSError(f"cannot store times in {folder}: {error.strerror}; fix: {fix}") from None


def _measure_and_save(ops: list[str], args: argparse.Namespace) -> "list[Measurement]":
    from tqdm import tqdm

    from kernel_loader._cli.measuring.timing import Stopwatch
    from kernel_loader._cli.measuring.tune import Contest
    from kernel_loader._dispatch.settings import read_settings
    from kernel_loader._dispatch.tuning import store

    settings, devices = read_settings(None, None, None), _options.chosen_devices(args.device)
    stopwatches = [Stopwatch(args.seconds, d, patience=_PATIENCE_SECONDS) for d in devices]
    contests = (Contest(op, settings, stopwatch) for op in ops for stopwatch in stopwatches)
    plan = {contest: contest.samples(args.dtype) for contest in contests}
    measurements: list[Measurement] = []
    with tqdm(total=sum(map(len, plan.values())), unit="sample", mininterval=1) as bar:
        for contest, samples in plan.items():
            bar.set_description(contest.op, refresh=False)
            found: list[Measurement] = []
            for sample in samples:
                found += filter(None, [contest.measure(sample)])
                bar.update()
            for name in sorted(contest.unused) if samples else ():
                bar.write(f"{name} served no sample call, so it was not timed", sys.stderr)
            if found:  # op by op, so that an interrupted run keeps what it finished
                store.save(found, contest.packages())
            measurements += found
    return measurements
