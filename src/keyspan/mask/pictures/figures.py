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

_MAX_EDGE_CELLS = 256  # along an edge: fewer than its pixels, so that none is dropped
RULED = 48  # the most cells along an edge that get a line and a label each
_COLUMNS = 4  # panels abreast
_MAX_ASPECT = 8

_SMALL_PANEL_INCHES, _LARGE_PANEL_INCHES = 2.2, 3.2
_LABEL_INCHES, _CHARACTER_INCHES = 0.17, 0.085  # a label's height, and one character's width
_MARGIN_INCHES, _TITLE_INCHES, _COLOUR_BAR_INCHES, _LEGEND_INCHES = 0.7, 0.2, 0.5, 0.6

Colour = tuple[int, int, int]


def mask_figure(spans: Spans, labels: Any, query_labels: Any, ax: Axes | None) -> Any:
    """Draw one panel for each sequence and head, and return the figure."""
    figure, axes = frame(spans.shape, labels, query_labels, ax)
    for panel, target in enumerate(axes):
        draw_mask(target, spans, panel)
    if ax is None:
        legend(figure, {"visible": VISIBLE, "hidden": HIDDEN}, spans.shape)
    return figure


def draw_mask(ax: Axes, spans: Spans, panel: int) -> None:
    shares = coverage(spans, panel, *grid_shape(spans.shape))
    paint(ax, colours(shares), spans.shape)


def grid_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Return the height and width of the grid that stands for one panel."""
    return min(shape[2], _MAX_EDGE_CELLS), min(shape[3], _MAX_EDGE_CELLS)


def cell_maxima(queries: Array, keys: Array, values: Array, shape: Sequence[int]) -> Array:
    """Return the largest of `values` in each cell of the grid, and `-inf` where there is none."""
    height, width = grid_shape(shape)
    q_len, kv_len = shape[2:]
    rows = queries * height // q_len
    columns = ((keys + 1) * width - 1) // kv_len  # the inverse of the edges in `coverage`
    grid = np.full(height * width, -np.inf)
    with np.errstate(invalid="ignore"):  # a NaN is meant to win
        np.maximum.at(grid, (rows * width + columns).ravel(), values.ravel())
    return grid.reshape(height, width)


def cells_holding(queries: Array, keys: Array, shape: Sequence[int]) -> Array:
    """Mark the cells of the grid that hold any of the pairs of `queries` and `keys`."""
    return cell_maxima(queries, keys, np.ones(len(keys)), shape) > 0


def frame(
    shape: Sequence[int], labels: Any, query_labels: Any, ax: Axes | None
) -> tuple[Any, list[Axes]]:
    """Return a figure, and titled and labelled axes for each panel of a 4-D `shape`."""
    if 0 in shape:
        raise ValueError(f"The shape is {tuple(shape)}: there is nothing to draw. Pass more cells.")
    names = read_labels(labels, query_labels, shape)
    headings = titles(shape)
    axes = _new_axes(len(headings), shape, names) if ax is None else [_check_given_axes(ax, shape)]
    for panel, (target, heading) in enumerate(zip(axes, headings, strict=True)):
        _style_axes(target, shape, names[panel // shape[1]])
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
    rgba = where[..., None] * (*colour, 255)
    paint(ax, rgba.astype(np.uint8), shape)


def number_rows(ax: Axes, numbers: Sequence[int]) -> None:
    """Write a number to the right of each row."""
    side = ax.secondary_yaxis("right")
    side.set_ticks(range(len(numbers)), [str(number) for number in numbers])
    side.tick_params(length=0, labelsize=min(10, 150 / len(numbers)), labelcolor=_hex(VISIBLE))
    side.spines[:].set_visible(False)


def legend(figure: Any, meanings: dict[str, Colour], shape: Sequence[int]) -> None:
    """Say below the panels what the colours mean, and what is left out."""
    handles = [Patch(color=_hex(colour), label=name) for name, colour in meanings.items()]
    title = " ".join(notes(shape, *grid_shape(shape))) or None
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, title=title
    )


def _hex(colour: Colour) -> str:
    return "#" + bytes(colour).hex()


def _check_given_axes(ax: Axes, shape: Sequence[int]) -> Axes:
    if not isinstance(ax, Axes):
        raise TypeError(f"ax is a {type(ax).__name__}. Pass one Matplotlib Axes.")
    if shape[0] * shape[1] > 1:
        raise ValueError(
            f"ax holds one panel, but the shape is {tuple(shape)}. "
            "Pick a sequence and a head, as in mask[0, 0], or leave ax out."
        )
    return ax


def _aspect(shape: Sequence[int]) -> float:
    """Return a panel's height over its width: cells are square, unless that leaves a sliver."""
    return min(max(shape[2] / shape[3], 1 / _MAX_ASPECT), _MAX_ASPECT)


def _ticks(names: Names) -> dict[int, str]:
    """Return the labels that fit on an axis, by position."""
    if not names:
        return {}
    step = math.ceil(len(names) / RULED)
    return {position: tick_text(names[position]) for position in range(0, len(names), step)}


def _new_axes(count: int, shape: Sequence[int], names: list[Labels]) -> list[Axes]:
    """Open a figure that is large enough for `count` panels and their labels."""
    ticks = [_ticks(axis) for labels in names[:count] for axis in labels]
    longest = max((len(text) for axis in ticks for text in axis.values()), default=0)
    margin = _MARGIN_INCHES + _CHARACTER_INCHES * longest
    edge = _SMALL_PANEL_INCHES if max(shape[2:]) <= RULED else _LARGE_PANEL_INCHES
    edge = max(edge, _LABEL_INCHES * max(map(len, ticks)))
    aspect = _aspect(shape)
    panel_width = edge / max(aspect, 1) + margin
    panel_height = edge * min(aspect, 1) + margin + _TITLE_INCHES

    columns = min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    width = max(columns * panel_width, _LARGE_PANEL_INCHES) + _COLOUR_BAR_INCHES
    height = rows * panel_height + _LEGEND_INCHES
    layout = ConstrainedLayoutEngine(compress=True, h_pad=0.08, w_pad=0.1)
    figure = pyplot.figure(figsize=(width, height), layout=layout)
    return [figure.add_subplot(rows, columns, panel + 1) for panel in range(count)]


def _style_axes(ax: Axes, shape: Sequence[int], labels: Labels) -> None:
    """Set the ticks of one panel, and rule its cells if they are few."""
    ax.set_box_aspect(_aspect(shape))
    ax.spines[:].set_visible(False)
    ax.tick_params(which="both", length=0)
    ax.grid(False)
    q_len, kv_len = shape[2:]
    for axis, size, names in (ax.xaxis, kv_len, labels.keys), (ax.yaxis, q_len, labels.queries):
        if ticks := _ticks(names):
            angle = 90 if axis is ax.xaxis else 0
            as_text = {"parse_math": False, "usetex": False}
            axis.set_ticks(list(ticks), list(ticks.values()), rotation=angle, **as_text)
        else:
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            axis.set_major_formatter(EngFormatter(sep="") if size > 9999 else "{x:.0f}")
    if max(q_len, kv_len) <= RULED:
        style: dict[str, Any] = {"colors": "white", "linewidths": min(1.5, 16 / max(q_len, kv_len))}
        ax.hlines(np.arange(1, q_len) - 0.5, -0.5, kv_len - 0.5, **style)
        ax.vlines(np.arange(1, kv_len) - 0.5, -0.5, q_len - 0.5, **style)
