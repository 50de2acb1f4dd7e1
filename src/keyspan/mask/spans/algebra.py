"""Operations from spans to spans: set algebra, and the selection and joining of rows and keys.

Where a function takes a `shape`, it is the one that both operands broadcast to.
"""

import math
from collections.abc import Sequence

import numpy as np

from keyspan.mask.limits import check_shape
from keyspan.mask.spans.line import merged
from keyspan.mask.spans.sources import between
from keyspan.mask.spans.store import (
    Array,
    Clipped,
    Shared,
    Spans,
    allocate,
    clamp_keys,
    clear_empty,
    clip,
    concatenate,
    cut_out,
    expand,
    from_rows,
    listed,
    one_a_row,
    source_rows,
    with_pool,
    without_empty,
)


def intersection(a: Spans, b: Spans, shape: Sequence[int]) -> Spans:
    """Return the cells in both, in time linear in the result and in the smaller operand."""
    for whole, other in (a, b), (b, a):
        if whole.count == 1 and whole.ends[0] - whole.starts[0] == shape[3]:  # a decoding step
            return Spans(listed(other).encoded.copy())
    if a.single and b.single:
        return _overlap(a, b, shape)
    if isinstance(a, Shared) and isinstance(b, Shared):
        return _pair_by_pair(a, b, shape)
    for one, other in (a, b), (b, a):
        if isinstance(one, Shared) and other.single:
            return clip(expand(one, shape), expand(other, shape))
        # Meet like with like first, so that shared rows stay shared.
        if isinstance(one, Clipped) and isinstance(other, Shared | Clipped):
            return intersection(intersection(one.unclipped, other, shape), one.bounds, shape)
        if isinstance(one, Clipped):
            return intersection(intersection(one.bounds, other, shape), one.unclipped, shape)
    few, many = (a, b) if a.count * b.rows <= b.count * a.rows else (b, a)
    rows = source_rows(many, shape)
    if isinstance(many, Shared):
        rows, many = many.index[rows], many.pool
    return cut_out(listed(expand(few, shape)), many, rows)


def _overlap(a: Spans, b: Spans, shape: Sequence[int]) -> Spans:
    """Intersect two masks that have one span a row."""
    spans = allocate(shape, math.prod(shape[:3]))
    rows, a_rows, b_rows = shape[:3], a.shape[:3], b.shape[:3]
    np.maximum(a.starts.reshape(a_rows), b.starts.reshape(b_rows), out=spans.starts.reshape(rows))
    np.minimum(a.ends.reshape(a_rows), b.ends.reshape(b_rows), out=spans.ends.reshape(rows))
    if np.count_nonzero(spans.starts):  # else every empty span is 0:0 already
        clear_empty(spans)
    return spans


def _pair_by_pair(a: Shared, b: Shared, shape: Sequence[int]) -> Spans:
    """Intersect each pair of pooled rows once."""
    a_rows, b_rows = a.index[source_rows(a, shape)], b.index[source_rows(b, shape)]
    names = a_rows.astype(np.int64) * b.pool.rows + b_rows
    _, pairs, index = np.unique(names, return_index=True, return_inverse=True)
    few = listed(from_rows((1, 1, len(pairs), shape[3]), a.pool, a_rows[pairs]))
    return from_rows(shape, cut_out(few, b.pool, b_rows[pairs]), index)


def union(a: Spans, b: Spans, shape: Sequence[int]) -> Spans:
    """Return the cells in either."""
    if not (a.single and b.single):
        return complement(intersection(complement(a), complement(b), shape))
    bounds = np.empty((2, *shape[:3], 2), np.int32)
    for side, spans in enumerate((a, b)):
        bounds[0, ..., side] = spans.starts.reshape(spans.shape[:3])
        bounds[1, ..., side] = spans.ends.reshape(spans.shape[:3])
    return between(bounds[0], bounds[1], shape[3])


def complement(spans: Spans) -> Spans:
    """Return the gaps before, between and after each row's spans."""
    if isinstance(spans, Shared):
        return with_pool(spans, complement(spans.pool))
    first = spans.first + np.arange(spans.rows + 1, dtype=np.int32)  # a row has one gap more
    inner = np.ones(spans.count + spans.rows + 1, bool)
    inner[first] = False
    starts, ends = np.zeros(len(inner) - 1, np.int32), np.empty(len(inner) - 1, np.int32)
    starts[inner[:-1]] = spans.ends
    ends[inner[1:]] = spans.starts
    ends[first[1:] - 1] = spans.shape[3]
    return without_empty(spans.shape, first, starts, ends)


def take(spans: Spans, axis: int, index: Array) -> Spans:
    """Select along the batch, the heads or the queries."""
    shape = [len(index) if i == axis else size for i, size in enumerate(spans.shape)]
    check_shape(shape)
    b, h, q = (index if i == axis else np.arange(spans.shape[i]) for i in range(3))
    heads = b[:, None, None] * spans.shape[1] + h[:, None]
    return from_rows(shape, spans, (heads * spans.shape[2] + q).ravel())


def take_keys(spans: Spans, index: Array | range) -> Spans:
    """Keep the keys in `index`, which rises."""
    if isinstance(spans, Clipped):
        return clip(take_keys(spans.unclipped, index), take_keys(spans.bounds, index))
    if isinstance(spans, Shared):
        return with_pool(spans, take_keys(spans.pool, index))
    rows = spans.shape[:3]
    starts, ends = _rank(spans.starts, index), _rank(spans.ends, index)
    shape = (*rows, len(index))
    if spans.single:
        return one_a_row(shape, starts.reshape(rows), ends.reshape(rows))
    if isinstance(index, range) and index.step == 1:  # no gap closes
        return without_empty(shape, spans.first, starts, ends)
    origins = spans.owners() * (len(index) + 1)
    return merged(shape, origins + starts, origins + ends)


def _rank(keys: Array, index: Array | range) -> Array:
    """Return how many of `index` lie before each key."""
    if isinstance(index, range):
        return clamp_keys(-((index.start - keys) // index.step), len(index))
    return index.searchsorted(keys)


def join(parts: Sequence[Spans]) -> Spans:
    """Concatenate along the batch."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    check_shape(shape)
    if not any(isinstance(part, Shared) for part in parts):
        return concatenate(shape, parts)
    pools = [part.pool if isinstance(part, Shared) else part for part in parts]
    origins = np.cumsum([0] + [pool.rows for pool in pools]).tolist()
    index = [
        origin + (part.index if isinstance(part, Shared) else np.arange(part.rows))
        for part, origin in zip(parts, origins, strict=False)
    ]
    pool = concatenate((1, 1, origins[-1], shape[3]), pools)
    return from_rows(shape, pool, np.concatenate(index))
