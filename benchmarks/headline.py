"""Draw docs/speed.svg from the first table of figures in docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# A model, its format, and then a prompt's and decoding's speed over the better rival.
ROW = re.compile(r"^\| ([^|]+) \| `?(\w+)`? \|[^|]+\| ([\d.]+)× \|[^|]+\| ([\d.]+)× \|$", re.M)  # noqa: RUF001
JOBS = {"reading a prompt": "#0072b2", "writing tokens": "#e69f00"}


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text("utf-8"))
    figure = Figure((7, 1.2 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (job, colour) in enumerate(JOBS.items()):
        heights = [row + 0.4 * place - 0.2 for row in range(len(rows))]
        speeds = [float(row[2 + place]) for row in rows]
        bars = axes.barh(heights, speeds, 0.4, label=job, color=colour)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(rows)), [f"{model}, {format}" for model, format, *_ in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed over the better of llama.cpp and ik_llama.cpp")
    figure.legend(loc="outside upper center", ncols=len(JOBS), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
