"""A mask as text, drawn from its spans."""

import numpy as np

from keyspan.spans import Array, Spans

_SIDE, _PANELS = 40, 8  # the most cells along an edge, and the most pictures of one mask


def coverage(spans: Spans, panel: int, height: int, width: int) -> Array:
    """The visible share of each cell of a `(height, width)` grid over one batch and head.

    `panel` counts heads first, then sequences. The grid is at most `(q_len, kv_len)`.
    """
    q_len, kv_len = spans.shape[2:]
    first = spans.first[panel * q_len : (panel + 1) * q_len + 1]
    bands = np.arange(q_len) * height // q_len
    edges = np.arange(width + 1) * kv_len // width
    origins, widths = np.repeat(bands, np.diff(first)) * (width + 1), np.diff(edges)

    def cells_from(keys: Array) -> Array:
        """How many cells of each part of the grid lie at or after their span's key."""
        columns = edges.searchsorted(keys, "right") - 1
        places, size = origins + columns, height * (width + 1)
        whole = np.bincount(places, minlength=size).reshape(height, -1).cumsum(1)[:, :-1]
        before = np.bincount(places, keys - edges[columns], size).reshape(height, -1)[:, :-1]
        return whole * widths - before

    own = slice(first[0], first[-1])
    visible = cells_from(spans.starts[own]) - cells_from(spans.ends[own])
    return visible / np.outer(np.bincount(bands), widths)


def text(spans: Spans) -> str:
    """`■` is visible and `·` hidden. Scaled down, `▪` is a part that holds both."""
    batch, heads, q_len, kv_len = spans.shape
    if 0 in spans.shape:
        return f"(an empty mask of shape {spans.shape})"
    height, width = min(q_len, _SIDE), min(kv_len, _SIDE)
    parts = []
    for panel in range(min(batch * heads, _PANELS)):
        grid = coverage(spans, panel, height, width)
        lines = [" ".join(row) for row in np.select([grid == 1, grid == 0], ["■", "·"], "▪")]
        names = [f"batch {panel // heads}"] * (batch > 1) + [f"head {panel % heads}"] * (heads > 1)
        parts.append("\n".join([", ".join(names), *lines] if names else lines))
    if batch * heads > _PANELS:
        parts.append(f"(and {batch * heads - _PANELS} more)")
    if (height, width) != (q_len, kv_len):
        parts.append(f"({q_len} × {kv_len}, scaled down to {height} × {width})")
    return "\n".join(parts)
