"""Draw the README's charts from the tables in docs/benchmarks.md: `python -m tools.chart`."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
GRID_ROW = re.compile(
    r"^\| (\([\d, ]+\)) \| ([a-z +]+) \| [\d.]+ \| ([\d.]+)× \| [\d.]+ \| ([\d.]+)× \|$", re.M
)
COLOURS = "#9ecae1", "#4292c6", "#08519c"


def whole_models(page):
    """One group of bars for each row of the page's first table of whole models."""
    table = page.partition("| work | real |")[2].partition("\n\n")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    columns = {"OpenVINO": 6, "keyspan": 3, "keyspan, compiled": 4}
    colours = "#bdbdbd", "#fdae6b", "#4292c6", "#08519c"
    figure = Figure((9, 3.6), layout="constrained")
    ax = figure.subplots()
    top, ticks = 0, []
    for row in rows:
        cells = {"stock model": "1×"} | {name: row[column] for name, column in columns.items()}
        start = top
        for (name, cell), colour in zip(cells.items(), colours, strict=True):
            if cell.endswith("×"):
                label = name if start == 0 else None
                bar = ax.barh(top, float(cell[:-1]), 0.92, color=colour, label=label)
                ax.bar_label(bar, fmt="%.1f×", fontsize=8, padding=2)
                top += 1
        ticks.append((start + top - 1) / 2)
        top += 0.7
    ax.set_yticks(ticks, [row[0] for row in rows])
    ax.invert_yaxis()
    ax.set_xlabel("speed over the stock model")
    ax.margins(x=0.08)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower right", frameon=False)
    return figure


def grid(page):
    rows = GRID_ROW.findall(page)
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
    return figure


def main():
    page = (DOCS / "benchmarks.md").read_text("utf-8")
    whole_models(page).savefig(DOCS / "images" / "models.png", dpi=110)
    grid(page).savefig(DOCS / "images" / "grid.png", dpi=110)


if __name__ == "__main__":
    main()
