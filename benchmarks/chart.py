"""Draw the speedups in the output of `kernel-loader bench --json` as an SVG bar chart."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

FORMAT = 1  # of the JSON that this reads
COLOURS = {"float32": "#0072b2", "bfloat16": "#e69f00", "float16": "#009e73"}


def draw(document: dict[str, Any], op: str, group: str) -> Figure:
    """A bar for each row and dtype, against the first rival."""
    rows = [r for r in document["rows"] if (r["op"], r["group"]) == (op, group) and r["rivals"]]
    if not rows:
        raise ValueError(f"it has no timed row of {op} in the group {group!r}")
    rival = next(iter(rows[0]["rivals"]))
    rows = [row for row in rows if rival in row["rivals"]]
    names, dtypes = (list(dict.fromkeys(row[key] for row in rows)) for key in ("row", "dtype"))
    height = 0.8 / len(dtypes)

    figure = Figure((8, 1.6 + len(names) * (0.1 + 0.17 * len(dtypes))), layout="constrained")
    axes = figure.subplots()
    for position, dtype in enumerate(dtypes):
        own = [row for row in rows if row["dtype"] == dtype]
        places = [names.index(row["row"]) - 0.4 + (position + 0.5) * height for row in own]
        speedups = [row["rivals"][rival]["speedup"] for row in own]
        bars = axes.barh(places, speedups, height, label=dtype, color=COLOURS.get(dtype))
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"speedup over {rival} (dashed: equal speed)")
    cpu, torch_version = document["cpu"], document["versions"]["torch"]
    machine = f"{cpu['name']}, {cpu['isa']}, threads: {cpu['threads']}"
    hardware = machine if document["device"] == "cpu" else document["device"]
    figure.suptitle(f"{op}, {group}\n{hardware}; torch {torch_version}", fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(dtypes), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("output", type=Path, help="the SVG file to write")
    parser.add_argument("--op", default="flash_attention")
    parser.add_argument("--group", default="forward")
    args = parser.parse_args()
    try:
        document = json.loads(args.results.read_text())
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f"it is not the JSON of bench, in format {FORMAT}")
        figure = draw(document, args.op, args.group)
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot draw {args.results}: {error}\n")
    # With no date and fixed ids, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        figure.savefig(args.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
