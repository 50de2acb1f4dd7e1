"""Picking, repeating and joining rows, and picking keys."""

from collections.abc import Sequence

import numpy as np

from keyspan.mask.limits import check_shape
from keyspan.mask.spans.line import merged
from keyspan.mask.spans.store import (
    Array,
    Shared,
    Spans,
    clipped,
    concatenate,
    from_rows,
    one_a_row,
    with_pool,
    without_empty,
)


def source_rows(spans: Spans, shape: Sequence[int]) -> Array:
    """For each row of `shape`, the row of `spans` that broadcasts to it."""
    rows = np.empty(shape[:3], np.int32)
    rows[...] = np.arange(spans.rows, dtype=np.int32).reshape(spans.shape[:3])
    return rows.ravel()


def expand(spans: Spans, shape: Sequence[int]) -> Spans:
    """Repeat the rows along axes of size 1."""
    if spans.shape == tuple(shape):
        return spans
    check_shape(shape)
    if spans.single:
        rows = spans.shape[:3]
        return one_a_row(shape, spans.starts.reshape(rows), spans.ends.reshape(rows))
    return from_rows(shape, spans, source_rows(spans, shape))


def take(spans: Spans, axis: int, index: Array) -> Spans:
    """Select along the batch, the heads or the queries."""
    shape = [len(index) if i == axis else size for i, size in enumerate(spans.shape)]
    check_shape(shape)
    b, h, q = (index if i == axis else np.arange(spans.shape[i]) for i in range(3))
    heads = b[:, None, None] * spans.shape[1] + h[:, None]
    return from_rows(shape, spans, (heads * spans.shape[2] + q).ravel())


def take_keys(spans: Spans, index: Array | range) -> Spans:
    """Keep the keys in `index`, which rises."""
    if isinstance(spans, Shared):
        return with_pool(spans, take_keys(spans.pool, index))
    rows, starts, ends = spans.shape[:3], _rank(spans.starts, index), _rank(spans.ends, index)
    shape = (*rows, len(index))
    if spans.single:
        return one_a_row(shape, starts.reshape(rows), ends.reshape(rows))
    if isinstance(index, range) and index.step == 1:  # no gap closes
        return without_empty(shape, spans.first, starts, ends)
    origins = spans.owners() * (len(index) + 1)
    return merged(shape, origins + starts, origins + ends)


def _rank(keys: Array, index: Array | range) -> Array:
    """How many of `index` lie before each key."""
    if isinstance(index, range):
        return clipped(-((index.start - keys) // index.step), len(index))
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
