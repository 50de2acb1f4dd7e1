"""Plots of a grid of queries and keys, with Matplotlib. The axes count tokens at any scale."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keyspan.mask.pictures.grid import HIDDEN, VISIBLE, colours, coverage, notes, titles
from keyspan.mask.pictures.labels import Labels, Names, read_labels, tick_text
from keyspan.mask.spans import Array, Spans

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.patches import Patch
    from matplotlib.ticker import EngFormatter, MaxNLocator
except ImportError as error:
    raise ImportError("Plots need the plot extra: pip install 'keyspan[plot]'") from error

_SIDE = 256  # the most cells along an edge: fewer than its pixels, so that none is dropped
RULED = 48  # the most cells along an edge that get a line and a label each
_COLUMNS = 4

Colour = tuple[int, int, int]


def mask_figure(spans: Spans, labels: Any, query_labels: Any, ax: Axes | None) -> Any:
    """One panel for each sequence and head."""
    figure, axes = frame(spans.shape, labels, query_labels, ax)
    for panel, target in enumerate(axes):
        draw_mask(target, spans, panel)
    if ax is None:
        legend(figure, {"visible": VISIBLE, "hidden": HIDDEN}, spans.shape)
    return figure


def draw_mask(ax: Axes, spans: Spans, panel: int) -> None:
    paint(ax, colours(coverage(spans, panel, *cells_of(spans.shape))), spans.shape)


def cells_of(shape: Sequence[int]) -> tuple[int, int]:
    """The height and width of the grid that stands for one panel."""
    return min(shape[2], _SIDE), min(shape[3], _SIDE)


def peaks(queries: Array, keys: Array, values: Array, shape: Sequence[int]) -> Array:
    """The largest of `values` in each cell of the grid, and `-inf` in a cell that has none."""
    (height, width), (q_len, kv_len) = cells_of(shape), shape[2:]
    rows, columns = queries * height // q_len, ((keys + 1) * width - 1) // kv_len  # as `coverage`
    grid = np.full(height * width, -np.inf)
    with np.errstate(invalid="ignore"):  # a NaN is meant to win
        np.maximum.at(grid, (rows * width + columns).ravel(), values.ravel())
    return grid.reshape(height, width)


def frame(
    shape: Sequence[int], labels: Any, query_labels: Any, ax: Axes | None
) -> tuple[Any, list[Axes]]:
    """A figure, and a titled and labelled pair of axes for each panel of a 4-D `shape`."""
    if 0 in shape:
        raise ValueError(f"The shape is {tuple(shape)}: there is nothing to draw. Pass more cells.")
    names, headings = read_labels(labels, query_labels, shape), titles(shape)
    axes = _new_axes(len(headings), shape, names) if ax is None else [_one(ax, shape)]
    for panel, (target, heading) in enumerate(zip(axes, headings, strict=True)):
        _dress(target, shape, names[panel // shape[1]])
        if panel + _COLUMNS >= len(axes):
            target.set_xlabel("key")
        if panel % _COLUMNS == 0:
            target.set_ylabel("query")
        if heading:
            target.set_title(heading)
    return axes[0].figure, axes


def paint(ax: Axes, cells: Any, shape: Sequence[int], **style: Any) -> Any:
    """Lay a grid of colours or numbers over the whole of `ax`."""
    extent = (-0.5, shape[3] - 0.5, shape[2] - 0.5, -0.5)
    return ax.imshow(
        cells, extent=extent, origin="upper", aspect="auto", interpolation="nearest", **style
    )


def mark(ax: Axes, where: Array, colour: Colour, shape: Sequence[int]) -> None:
    """Colour the cells of the grid at which `where` is true, and leave the others."""
    paint(ax, (where[..., None] * (*colour, 255)).astype(np.uint8), shape)


def number_rows(ax: Axes, numbers: Sequence[int]) -> None:
    """Write a number to the right of each row."""
    side = ax.secondary_yaxis("right")
    side.set_ticks(range(len(numbers)), [str(number) for number in numbers])
    side.tick_params(length=0, labelsize=min(10, 150 / len(numbers)), labelcolor=_hex(VISIBLE))
    side.spines[:].set_visible(False)


def legend(figure: Any, meanings: dict[str, Colour], shape: Sequence[int]) -> None:
    """Say below the panels what the colours mean, and what is left out."""
    handles = [Patch(color=_hex(colour), label=name) for name, colour in meanings.items()]
    title = " ".join(notes(shape, *cells_of(shape))) or None
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, title=title
    )


def _hex(colour: Colour) -> str:
    return "#" + bytes(colour).hex()


def _one(ax: Axes, shape: Sequence[int]) -> Axes:
    if not isinstance(ax, Axes):
        raise TypeError(f"ax is a {type(ax).__name__}. Pass one Matplotlib Axes.")
    if shape[0] * shape[1] > 1:
        raise ValueError(
            f"ax holds one panel, but the shape is {tuple(shape)}. "
            "Pick a sequence and a head, as in mask[0, 0], or leave ax out."
        )
    return ax


def _proportions(shape: Sequence[int]) -> float:
    """Height over width: square cells, unless that leaves a sliver."""
    return min(max(shape[2] / shape[3], 1 / 8), 8)


def _shown(names: Names) -> dict[int, str]:
    """The labels that fit, by position."""
    count = len(names or ())
    step = math.ceil(count / RULED)
    return {i: tick_text(names[i]) for i in range(0, count, step)} if names else {}


def _new_axes(count: int, shape: Sequence[int], names: list[Labels]) -> list[Axes]:
    texts = [_shown(side) for labels in names[:count] for side in labels]
    margin = 0.7 + 0.085 * max((len(t) for shown in texts for t in shown.values()), default=0)
    inches = max(2.2 if max(shape[2:]) <= RULED else 3.2, 0.17 * max(map(len, texts)))
    ratio, columns = _proportions(shape), min(count, _COLUMNS)
    rows, width, height = math.ceil(count / columns), inches / max(ratio, 1), inches * min(ratio, 1)
    size = max(columns * (width + margin), 3.2) + 0.5, rows * (height + margin + 0.2) + 0.6
    layout = ConstrainedLayoutEngine(compress=True, h_pad=0.08, w_pad=0.1)
    figure = pyplot.figure(figsize=size, layout=layout)
    return [figure.add_subplot(rows, columns, panel + 1) for panel in range(count)]


def _dress(ax: Axes, shape: Sequence[int], labels: Labels) -> None:
    ax.set_box_aspect(_proportions(shape))
    ax.spines[:].set_visible(False)
    ax.tick_params(which="both", length=0)
    ax.grid(False)
    q_len, kv_len = shape[2:]
    for axis, size, names in (ax.xaxis, kv_len, labels.keys), (ax.yaxis, q_len, labels.queries):
        if shown := _shown(names):
            angle = 90 if axis is ax.xaxis else 0
            plain = {"parse_math": False, "usetex": False}
            axis.set_ticks(list(shown), list(shown.values()), rotation=angle, **plain)
        else:
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            axis.set_major_formatter(EngFormatter(sep="") if size > 9999 else "{x:.0f}")
    if max(q_len, kv_len) <= RULED:
        style: dict[str, Any] = {"colors": "white", "linewidths": min(1.5, 16 / max(q_len, kv_len))}
        ax.hlines(np.arange(1, q_len) - 0.5, -0.5, kv_len - 0.5, **style)
        ax.vlines(np.arange(1, kv_len) - 0.5, -0.5, q_len - 0.5, **style)
