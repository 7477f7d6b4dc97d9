"""Results as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from kernel_loader._cli.measuring.measure import Result, mean_speedups
from kernel_loader._cli.measuring.rows import Row
from kernel_loader._dispatch.text import columns, duration, wrapped

# By key of a result: the column's title, its format, and what it means.
_FIGURES = {
    "gflops": ("GFLOP/s", "{:.1f}", ""),
    "peak_share": ("of peak", "{:.0%}", "share of the multiply-add peak, measured beside the row"),
    "read_share": ("of read", "{:.0%}", "share of the bandwidth of a plain read of as many bytes"),
    "floor_ratio": (
        "/floor",
        "{:.2f}",
        "our time over the longer of that read and the peak's time",
    ),
    "copy_ratio": ("/copy", "{:.2f}", "our time over that of a copy of as many bytes"),
}


def heading(document: dict[str, Any]) -> str:
    cpu, versions = document["cpu"], document["versions"]
    clock = {"cpu": "CPU time", "wall": "wall time", "events": "time by CUDA events"}[
        document["clock"]
    ]
    return (
        f"{cpu['name']}, {cpu['isa']}, threads: {cpu['threads']}, device: {document['device']}\n"
        f"kernel-loader {versions['kernel_loader']}, torch {versions['torch']}; best {clock}"
    )


def render(results: Sequence[Result]) -> str:
    """One table, for rows of one group and dtype."""
    first = results[0]
    servers = list(dict.fromkeys(filter(None, (result["served_by"] for result in results))))
    title = f"{first['op']}, {first['group']}, {first['dtype']}"
    figures = [key for key in _FIGURES if any(result[key] is not None for result in results)]
    means = mean_speedups(results)
    variants = list(dict.fromkeys(label for result in results for label in result["variants"]))

    header = ["row", "ours", *(_FIGURES[key][0] for key in figures)]
    header += [cell for name in means for cell in (name, "speedup")]
    lines = [[*header, *(f"/{label}" for label in variants)]]
    for result in results:
        line = [result["row"], duration(result["seconds"])]
        line += [_cell(_FIGURES[key][1], result[key]) for key in figures]
        for rival in (result["rivals"].get(name, {}) for name in means):
            line += [duration(rival.get("seconds")), _cell("{:.2f}x", rival.get("speedup"))]
        ratios = (result["variants"].get(label, {}).get("time_ratio") for label in variants)
        lines.append([*line, *(_cell("{:.2f}", ratio) for ratio in ratios)])
    if len(servers) == 1:
        title += f": served by {servers[0]}"
    elif servers:
        for line, name in zip(
            lines, ["served by", *(r["served_by"] for r in results)], strict=True
        ):
            line.append(name or "-")
    if means and len(results) > 1:
        speedups = (cell for mean in means.values() for cell in ("", f"{mean:.2f}x"))
        lines.append(["geometric mean", *[""] * (1 + len(figures)), *speedups])
    return "\n".join([title, *columns(lines), *_notes(results)])


def legend(results: Sequence[Result]) -> str:
    lines = ["speedup: the rival's time over ours"]
    for key, (title, _, meaning) in _FIGURES.items():
        if meaning and any(result[key] is not None for result in results):
            lines.append(f"{title}: {meaning}")
    if any(result["variants"] for result in results):
        lines.append("/variant: our time over our own on that variant of the row")
    return "\n".join(lines)


def listing(rows: Sequence[Row]) -> list[str]:
    lines = dict.fromkeys(
        (row.loaded, row.benchmark.group, row.benchmark.case.name) for row in rows
    )
    return columns([("name", "group", "row"), *lines], left=3)


def _cell(form: str, value: float | None) -> str:
    return "-" if value is None else form.format(value)


def _notes(results: Sequence[Result]) -> Iterator[str]:
    for key, text in (("peak_gflops", "peak {} GFLOP/s"), ("read_gb_per_second", "read {} GB/s")):
        if rates := sorted(result[key] for result in results if result[key]):
            span = dict.fromkeys(f"{rate:.0f}" for rate in (rates[0], rates[-1]))
            yield "measured " + text.format(" to ".join(span))
    skipped = dict.fromkeys(item for result in results for item in result["skipped"].items())
    for name, reason in skipped:
        yield from wrapped(f"{name} skipped: ", reason, 2)
    for result in results:
        for name, problem in result["mismatches"].items():
            yield from wrapped("MISMATCH: ", f"{name} on {result['row']}: {problem}", 2)
