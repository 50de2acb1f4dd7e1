"""What every picture shares: a mask as a grid of shades, its panels and its colours."""

from collections.abc import Sequence

import numpy as np

from keyspan.mask.spans import Array, Shared, Spans

PANELS = 8  # the most pictures of one mask
VISIBLE, HIDDEN, LEAK = (37, 99, 165), (226, 229, 233), (214, 39, 40)
_POOLED = 4096  # shared rows that are measured at once


def coverage(spans: Spans, panel: int, height: int, width: int) -> Array:
    """The visible share of each cell of a `(height, width)` grid over one batch and head.

    `panel` counts heads first, then sequences. The grid is at most `(q_len, kv_len)`.
    """
    q_len, kv_len = spans.shape[2:]
    rows, bands = slice(panel * q_len, (panel + 1) * q_len), np.arange(q_len) * height // q_len
    edges = np.arange(width + 1) * kv_len // width
    if isinstance(spans, Shared):
        visible = _shared_cells(spans.pool, spans.index[rows], bands, edges)
    else:
        visible = _cells(spans, rows, bands, edges)
    return visible / np.outer(np.bincount(bands), np.diff(edges))


def _cells(spans: Spans, rows: slice, bands: Array, edges: Array) -> Array:
    """The visible cells of `rows`, summed by each row's band and between each pair of `edges`."""
    first, height = spans.first[rows.start : rows.stop + 1], bands[-1] + 1
    origins = np.repeat(bands, np.diff(first)) * len(edges)

    def cells_from(keys: Array) -> Array:
        """How many cells of each part of the grid lie at or after their span's key."""
        columns = edges.searchsorted(keys, "right") - 1
        places, size = origins + columns, height * len(edges)
        whole = np.bincount(places, minlength=size).reshape(height, -1).cumsum(1)[:, :-1]
        before = np.bincount(places, keys - edges[columns], size).reshape(height, -1)[:, :-1]
        return whole * np.diff(edges) - before

    own = slice(first[0], first[-1])
    return cells_from(spans.starts[own]) - cells_from(spans.ends[own])


def _shared_cells(pool: Spans, index: Array, bands: Array, edges: Array) -> Array:
    """The same for rows that repeat those of `pool`, each of which is measured once."""
    visible = np.zeros((bands[-1] + 1, len(edges) - 1))
    for start in range(index.min(), index.max() + 1, _POOLED):
        count = min(_POOLED, index.max() + 1 - start)
        own = (start <= index) & (index < start + count)
        repeats = np.bincount(
            bands[own] * count + index[own] - start, minlength=len(visible) * count
        )
        cells = _cells(pool, slice(start, start + count), np.arange(count), edges)
        visible += repeats.reshape(-1, count) @ cells
    return visible


def colours(shares: Array) -> Array:
    """RGB bytes for a grid from `coverage`.

    Only an empty cell looks hidden and only a full one looks visible, so that a narrow window or
    one hidden key still shows among a million tokens.
    """
    shade = np.where((shares > 0) & (shares < 1), 0.35 + 0.4 * shares, shares)[..., None]
    return np.rint(shade * VISIBLE + (1 - shade) * HIDDEN).astype(np.uint8)


def titles(shape: Sequence[int]) -> list[str]:
    """Return the title of each panel that is drawn. A lone panel's title is empty."""
    if 0 in shape:
        return []
    batch, heads = shape[:2]
    found = []
    for panel in range(min(batch * heads, PANELS)):
        sequence, head = divmod(panel, heads)
        parts = [f"batch {sequence}"] if batch > 1 else []
        if heads > 1:
            parts.append(f"head {head}")
        found.append(", ".join(parts))
    return found


def notes(shape: Sequence[int], height: int, width: int) -> list[str]:
    """What a picture with `height` × `width` cells in each panel leaves out."""
    batch, heads, q_len, kv_len = shape
    if 0 in shape:
        return [f"(an empty mask of shape {tuple(shape)})"]
    more = [f"(and {batch * heads - PANELS} more)"] * (batch * heads > PANELS)
    scaled = f"({q_len} × {kv_len}, scaled down to {height} × {width})"
    return more + [scaled] * ((height, width) != (q_len, kv_len))


def printable(text: object) -> str:
    """`text` with its control characters spelt out, so that none of them takes effect."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
