"""Turns spans into bool cells, counts and padded bounds, and compares them."""

import math

import numpy as np

from keyspan.mask.limits import check_spans
from keyspan.mask.spans.algebra import intersection
from keyspan.mask.spans.store import Array, Clipped, Shared, Spans, from_rows, listed, to_line

_CELLS_PER_SPAN = 4  # that take as much memory to count as a listed span does


def equal(a: Spans, b: Spans) -> bool:
    """Return whether both have the same shape and the same visible cells."""
    if (a.shape, a.count) != (b.shape, b.count):
        return False
    if np.array_equal(a.encoded, b.encoded):
        return True
    if isinstance(a, Shared | Clipped) and isinstance(b, Shared | Clipped):  # list neither
        both = row_counts(intersection(a, b, a.shape))
        return np.array_equal(both, row_counts(a)) and np.array_equal(both, row_counts(b))
    return np.array_equal(listed(a).encoded, listed(b).encoded)


def to_dense(spans: Spans) -> Array:
    """Return the cells as a 4-D bool array."""
    if isinstance(spans, Clipped):
        return to_dense(spans.unclipped) & to_dense(spans.bounds)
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


def keys_before(spans: Clipped, rows: slice, keys: Array) -> Array:
    """Return `(rows, keys)` counts: how many keys each row sees before each of `keys`."""
    starts, ends = to_line(spans.unclipped.pool)
    seen_before_span = np.concatenate([[0], (ends - starts).cumsum()])

    def seen_before(places: Array) -> Array:
        span = np.minimum(ends.searchsorted(places), len(ends) - 1)
        return seen_before_span[span] + np.clip(places - starts[span], 0, (ends - starts)[span])

    origins = spans.unclipped.index[rows, None].astype(np.int64) * (spans.shape[3] + 1)
    low, high = spans.bounds.starts[rows, None], spans.bounds.ends[rows, None]
    return seen_before(origins + np.clip(keys, low, high)) - seen_before(origins + low)


def row_counts(spans: Spans) -> Array:
    """Return how many keys each row sees."""
    if isinstance(spans, Clipped):
        return keys_before(spans, slice(None), np.array([spans.shape[3]])).reshape(spans.shape[:3])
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
    if isinstance(spans, Clipped):
        pool = spans.unclipped.pool
        names, groups = np.unique(panels * pool.rows + spans.unclipped.index, return_inverse=True)
        if len(names) * kv_len <= _CELLS_PER_SPAN * spans.count:
            # For each pooled row in a head: its cells, times how many of its rows reach each key.
            panels, index = np.divmod(names, pool.rows)
            cells = to_dense(from_rows((1, 1, len(index), kv_len), pool, index))[0, 0]
            reached = _count_spans(spans.bounds, groups, weights, len(names))
            counts = np.zeros((batch * heads, kv_len), np.int64)
            np.add.at(counts, panels, reached * cells)
            return counts.reshape(batch, heads, kv_len)
    if isinstance(spans, Shared):  # count each pooled row once for a head, with its repeats
        pool = spans.pool
        names, weights = np.unique(panels * pool.rows + spans.index, return_counts=True)
        panels, index = np.divmod(names, pool.rows)
        spans = listed(from_rows((1, 1, len(index), kv_len), pool, index))
    return _count_spans(spans, panels, weights, batch * heads).reshape(batch, heads, kv_len)


def _count_spans(spans: Spans, groups: Array, weights: Array, group_count: int) -> Array:
    """Return `(group_count, kv_len)` sums of the weights of each group's rows that see each key."""
    kv_len = spans.shape[3]
    sizes = np.diff(spans.first)
    origins, weights = (groups * (kv_len + 1)).repeat(sizes), weights.repeat(sizes)
    steps = np.zeros(group_count * (kv_len + 1), np.int64)
    np.add.at(steps, origins + spans.starts, weights)
    np.subtract.at(steps, origins + spans.ends, weights)
    return steps.reshape(group_count, kv_len + 1)[:, :-1].cumsum(1)
