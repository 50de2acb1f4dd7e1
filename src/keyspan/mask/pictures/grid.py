"""What every picture shares: a mask as a grid of shades, its panels and its colours."""

import math
from collections.abc import Sequence

import numpy as np

from keyspan.mask.spans import Array, Clipped, Shared, Spans, keys_before

PANELS = 8  # the most pictures of one mask: a panel shows one sequence and head
VISIBLE, HIDDEN, LEAK = (37, 99, 165), (226, 229, 233), (214, 39, 40)  # as RGB

_SHARED_ROWS_AT_ONCE = 4096
_FAINTEST, _DARKEST = 0.35, 0.75  # the shades of a cell that is partly visible


def coverage(spans: Spans, panel: int, height: int, width: int) -> Array:
    """Return the visible share of each cell of a `(height, width)` grid over one panel.

    `panel` counts heads first, then sequences. The grid is at most `(q_len, kv_len)`. Each of its
    lines stands for a *band* of rows, and each of its columns for the keys between two *edges*.
    """
    q_len, kv_len = spans.shape[2:]
    rows = slice(panel * q_len, (panel + 1) * q_len)
    bands = np.arange(q_len) * height // q_len
    edges = np.arange(width + 1) * kv_len // width
    if isinstance(spans, Shared):
        visible = _count_shared(spans.pool, spans.index[rows], bands, edges)
    elif isinstance(spans, Clipped):
        visible = _count_clipped(spans, rows, bands, edges)
    else:
        visible = _count_visible(spans, rows, bands, edges)
    return visible / np.outer(np.bincount(bands), np.diff(edges))


def _count_visible(spans: Spans, rows: slice, bands: Array, edges: Array) -> Array:
    """Count the visible keys of `rows` in each cell of the grid."""
    first = spans.first[rows.start : rows.stop + 1]
    band_of_span = np.repeat(bands, np.diff(first))
    shape = (bands[-1] + 1, len(edges))  # with one more column, for spans that end at `kv_len`

    def count_from(keys: Array) -> Array:
        """Count in each cell the keys at or after `keys`, which has one key for each span."""
        columns = edges.searchsorted(keys, "right") - 1
        cells = band_of_span * shape[1] + columns
        begun = np.bincount(cells, minlength=math.prod(shape)).reshape(shape).cumsum(1)
        skipped = np.bincount(cells, keys - edges[columns], math.prod(shape)).reshape(shape)
        return begun[:, :-1] * np.diff(edges) - skipped[:, :-1]

    own = slice(first[0], first[-1])
    return count_from(spans.starts[own]) - count_from(spans.ends[own])


def _count_shared(pool: Spans, index: Array, bands: Array, edges: Array) -> Array:
    """Count as `_count_visible` does for the rows `pool[index]`, measuring each of them once."""
    height = bands[-1] + 1
    visible = np.zeros((height, len(edges) - 1))
    end = index.max() + 1
    for start in range(index.min(), end, _SHARED_ROWS_AT_ONCE):
        count = min(_SHARED_ROWS_AT_ONCE, end - start)
        by_pool_row = _count_visible(pool, slice(start, start + count), np.arange(count), edges)
        own = (start <= index) & (index < start + count)
        repeats = np.bincount(bands[own] * count + index[own] - start, minlength=height * count)
        visible += repeats.reshape(height, count) @ by_pool_row
    return visible


def _count_clipped(spans: Clipped, rows: slice, bands: Array, edges: Array) -> Array:
    """Count as `_count_visible` does, without listing the spans."""
    visible = np.zeros((bands[-1] + 1, len(edges) - 1))
    for start in range(0, len(bands), _SHARED_ROWS_AT_ONCE):
        own = bands[start : start + _SHARED_ROWS_AT_ONCE]
        some = slice(rows.start + start, rows.start + start + len(own))
        np.add.at(visible, own, np.diff(keys_before(spans, some, edges)))
    return visible


def colours(shares: Array) -> Array:
    """Return RGB bytes for a grid from `coverage`.

    Only an empty cell looks hidden and only a full one looks visible, so that a narrow window or
    one hidden key still shows among a million tokens.
    """
    is_partial = (shares > 0) & (shares < 1)
    shade = np.where(is_partial, _FAINTEST + (_DARKEST - _FAINTEST) * shares, shares)[..., None]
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
    """Say what a picture with `height` × `width` cells in each panel leaves out."""
    batch, heads, q_len, kv_len = shape
    if 0 in shape:
        return [f"(an empty mask of shape {tuple(shape)})"]
    found = []
    if batch * heads > PANELS:
        found.append(f"(and {batch * heads - PANELS} more)")
    if (height, width) != (q_len, kv_len):
        found.append(f"({q_len} × {kv_len}, scaled down to {height} × {width})")
    return found


def printable(text: object) -> str:
    """Return `text` with its control characters spelt out, so that none of them takes effect."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
