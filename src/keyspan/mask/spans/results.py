"""Turns spans into bool cells, counts and padded bounds, and compares them."""

import math

import numpy as np

from keyspan.mask.limits import check_spans
from keyspan.mask.spans.store import Array, Shared, Spans, from_rows, listed


def equal(a: Spans, b: Spans) -> bool:
    """Return whether both have the same shape and the same visible cells."""
    if (a.shape, a.count) != (b.shape, b.count):
        return False
    if np.array_equal(a.encoded, b.encoded):
        return True
    return np.array_equal(listed(a).encoded, listed(b).encoded)


def to_dense(spans: Spans) -> Array:
    """Return the cells as a 4-D bool array."""
    if isinstance(spans, Shared) and spans.pool.rows <= spans.rows:
        pool = to_dense(spans.pool).reshape(spans.pool.rows, spans.shape[3])
        return pool[spans.index].reshape(spans.shape)
    origins = spans.owners() * spans.shape[3]
    edges = np.empty(2 * spans.count + 2, np.int64)
    edges[0], edges[-1] = 0, math.prod(spans.shape)
    edges[1:-1:2], edges[2:-1:2] = origins + spans.starts, origins + spans.ends
    visible = np.zeros(len(edges) - 1, bool)
    visible[1::2] = True
    return visible.repeat(np.diff(edges)).reshape(spans.shape)


def to_padded(spans: Spans) -> Array:
    """Return starts and ends as `(2, batch, heads, q_len, most spans)`, padded with `0:0`."""
    spans = listed(spans)
    counts = np.diff(spans.first)
    most = int(counts.max(initial=1))
    check_spans(spans.rows * most)
    bounds, used = np.zeros((2, spans.rows, most), np.int64), np.arange(most) < counts[:, None]
    bounds[0][used], bounds[1][used] = spans.starts, spans.ends
    return bounds.reshape(2, *spans.shape[:3], most)


def row_counts(spans: Spans) -> Array:
    """Return how many keys each row sees."""
    if isinstance(spans, Shared):
        return row_counts(spans.pool).ravel()[spans.index].reshape(spans.shape[:3])
    counts = spans.ends - spans.starts
    if not spans.single:
        counts = np.add.reduceat(counts, spans.first[:-1], dtype=np.int32)
    return counts.astype(np.int64).reshape(spans.shape[:3])


def key_counts(spans: Spans) -> Array:
    """Return how many rows see each key."""
    batch, heads, q_len, kv_len = spans.shape
    panels = np.arange(spans.rows) // max(q_len, 1)  # each row's head, counted across the batch
    weights = np.ones(spans.rows, np.int64)
    if isinstance(spans, Shared):  # count each pooled row once for a head, with its repeats
        pool = spans.pool
        names, weights = np.unique(panels * pool.rows + spans.index, return_counts=True)
        panels, index = np.divmod(names, pool.rows)
        spans = listed(from_rows((1, 1, len(index), kv_len), pool, index))
    sizes = np.diff(spans.first)
    origins, weights = (panels * (kv_len + 1)).repeat(sizes), weights.repeat(sizes)
    steps = np.zeros(batch * heads * (kv_len + 1), np.int64)
    np.add.at(steps, origins + spans.starts, weights)
    np.subtract.at(steps, origins + spans.ends, weights)
    return steps.reshape(batch, heads, kv_len + 1)[..., :-1].cumsum(2)
