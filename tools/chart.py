"""Draw the README's chart from the grid's table in docs/benchmarks.md: `python -m tools.chart`."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(
    r"^\| (\([\d, ]+\)) \| ([a-z +]+) \| [\d.]+ \| ([\d.]+)× \| [\d.]+ \| ([\d.]+)× \|$", re.M
)
COLOURS = "#9ecae1", "#4292c6", "#08519c"


def main():
    rows = ROW.findall((DOCS / "benchmarks.md").read_text("utf-8"))
    shapes, kinds = (list(dict.fromkeys(row[i] for row in rows)) for i in range(2))
    ratios = np.array([row[2:] for row in rows], float).reshape(len(shapes), len(kinds), 2)
    figure = Figure((9, 3.6), layout="constrained")
    axes = figure.subplots(1, 2, sharex=True, sharey=True)
    for side, (ax, title) in enumerate(zip(axes, ("forward", "forward + backward"), strict=True)):
        for place, (shape, colour) in enumerate(zip(shapes, COLOURS, strict=True)):
            heights = np.arange(len(kinds)) + (place - 1) * 0.28
            bars = ax.barh(
                heights, ratios[place, :, side], 0.26, color=colour, label=None if side else shape
            )
            ax.bar_label(bars, fmt="%.1f×", fontsize=7, padding=2)
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set(title=title, xlabel="speed over the fastest peer", xlim=(0, 1.1 * ratios.max()))
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(range(len(kinds)), kinds)
    axes[0].invert_yaxis()
    figure.legend(
        title="(batch, heads, length, dim)", loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(DOCS / "images" / "grid.png", dpi=110)


if __name__ == "__main__":
    main()
