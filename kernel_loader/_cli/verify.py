"""Check every available extension against float64 on this machine."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from kernel_loader._cli import _options
from kernel_loader._dispatch.text import painted, wants_colour, wrapped

if TYPE_CHECKING:
    from kernel_loader._dispatch.verify import Verification

_FORMAT = 1
_FAILURES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="ops or extensions (default: all)")
    _options.add_dtype(parser)
    _options.add_device(parser, "the CPU and each kind of accelerator")
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from kernel_loader._dispatch.loader import resolve
    from kernel_loader._dispatch.registry import REGISTRY
    from kernel_loader._dispatch.settings import read_settings
    from kernel_loader._dispatch.verify import Verification, verify

    settings, devices = read_settings(None, None, None), _options.chosen_devices(args.device)
    resolved = map(resolve, args.names or REGISTRY.ops())
    chosen = {extension.name: (extension, op) for op, found in resolved for extension in found}
    results: list[Verification] = []
    for name, (extension, op) in chosen.items():
        _options.progress(f"checking {name}", fleeting=True)
        if settings.disables(name) and name not in args.names:
            found = [Verification(name, op, str(devices[0]), "disabled")]
        else:
            found = [verify(extension, op, device, args.dtype) for device in devices]
        found = [result for result in found if not result.skipped] or found[:1]
        results += found
        _options.progress("")
        for result in found if not args.json else ():
            print("\n".join(_lines(result, max(map(len, chosen)))), flush=True)

    passed, failed = sum(r.passed for r in results), sum(len(r.failures) for r in results)
    unchecked = [r.name for r in results if r.skipped and r.name in args.names]
    if args.json:
        _options.print_json({"format": _FORMAT, "results": [*map(dataclasses.asdict, results)]})
    else:
        print(f"\n{passed} checks passed, {failed} failed")
    if unchecked or not passed + failed:
        raise RuntimeError(f"could not check {', '.join(unchecked) or 'any extension'}")
    return int(failed > 0)


def _lines(result: "Verification", width: int) -> list[str]:
    status, colour = ("FAILED", "red") if result.failures else ("ok", "green")
    counts = {"failed": len(result.failures), "passed": result.passed, "refused": result.refused}
    text = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
    text = f"{result.device}: {text}"
    if result.skipped:
        status, colour, text = "skipped", "yellow", result.skipped
    lines = wrapped(f"{result.name:{width}}  {status:7}  ", text)
    if wants_colour():
        lines[0] = lines[0].replace(f"  {status}", f"  {painted(status, colour)}", 1)
    for failure in result.failures[:_FAILURES_SHOWN]:
        lines += wrapped("    ", failure, 6)
    if len(result.failures) > _FAILURES_SHOWN:
        lines.append(f"    and {len(result.failures) - _FAILURES_SHOWN} more, which --json lists")
    return lines
