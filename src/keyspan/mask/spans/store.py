"""How spans lie in memory: listed row by row, shared among rows, or shared and then clipped."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from keyspan.mask.limits import check_shape, check_spans

Array = NDArray[Any]
Shape = tuple[int, int, int, int]
T = TypeVar("T")

CHUNK_SPANS = 2**16  # spans that are worked on at once, where each needs several wide temporaries
SHARED, CLIPPED = -1, -2  # the first number of their encodings; listed spans start with their batch
AXES = 4  # the numbers in a shape


class Spans:
    """The visible keys of every row of a `(batch, heads, q_len, kv_len)` mask.

    Row `r` owns `starts[i]:ends[i]` for `i` in `first[r]:first[r + 1]`. Its spans are sorted, and
    neither touch nor are empty, except that a row which sees nothing owns the one span `0:0`. So
    equal masks have equal `first`, `starts` and `ends`, and most have exactly one span a row.

    The arrays are views of `encoded`: the shape, `first`, `starts` and `ends`, as int32.
    """

    def __init__(self, encoded: Array) -> None:
        self.encoded = encoded
        self.shape: Shape = tuple(encoded[:AXES].tolist())
        self.rows = rows = math.prod(self.shape[:3])
        starts_at = AXES + rows + 1
        self.count = count = (len(encoded) - starts_at) // 2
        self.first = encoded[AXES:starts_at]
        self.starts = encoded[starts_at : starts_at + count]
        self.ends = encoded[starts_at + count :]
        self.single = count == rows  # whether every row has one span
        self._derived: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, derive: Callable[[], T]) -> T:
        """Return `derive()`, which is computed once for these spans. Plans are kept here."""
        if key not in self._derived:
            return self._derived.setdefault(key, derive())  # threads that race get one winner
        return self._derived[key]

    def owners(self) -> Array:
        """Return the row that each span belongs to."""
        rows = np.arange(self.rows)
        return rows if self.single else rows.repeat(self.first[1:] - self.first[:-1])


class _Unlisted(Spans):
    """Spans in a shorter form. `first`, `starts` and `ends` are listed when first asked for."""

    def __init__(self, encoded: Array, count: int) -> None:
        self.encoded = encoded
        self.shape = tuple(encoded[1 : 1 + AXES].tolist())
        self.rows = math.prod(self.shape[:3])
        self.count = count  # of the spans, if they were listed
        self.single = False
        self._derived = {}

    def __getattr__(self, name: str) -> Array:
        if name not in ("first", "starts", "ends"):
            raise AttributeError(name)
        return getattr(self.cached(listed, lambda: listed(self)), name)


class Shared(_Unlisted):
    """Rows that repeat many spans, as under padding with holes: row `r` is `pool`'s `index[r]`.

    The algebra works on the pool. `encoded` is `SHARED`, the shape, `index` and the encoded pool.
    """

    def __init__(self, shape: Sequence[int], pool: Spans, index: Array, count: int) -> None:
        encoded = np.concatenate([(SHARED, *shape), index, pool.encoded], dtype=np.int32)
        super().__init__(encoded, count)
        pool_at = 1 + AXES + self.rows
        self.index = encoded[1 + AXES : pool_at]
        self.pool = Spans(encoded[pool_at:])


class Clipped(_Unlisted):
    """Shared rows, each cut to one range of keys, as under padding with holes and a causal mask.

    `bounds` has that range for each row. `encoded` is `CLIPPED` and the encodings of both.
    """

    def __init__(self, unclipped: Shared, bounds: Spans, count: int) -> None:
        encoded = np.concatenate([(CLIPPED,), bounds.encoded, unclipped.encoded], dtype=np.int32)
        super().__init__(encoded, count)
        self.unclipped = unclipped
        self.bounds = Spans(encoded[1 : 1 + len(bounds.encoded)])


def fits(mask: Shape, target: Sequence[int]) -> bool:
    """Return whether a mask of the first shape broadcasts to the second."""
    return (
        (mask[0] == 1 or mask[0] == target[0])
        and (mask[1] == 1 or mask[1] == target[1])
        and mask[2] == target[2]
        and mask[3] == target[3]
    )


def allocate(shape: Sequence[int], count: int) -> Spans:
    """Return `count` unset spans. Unless that is one a row, the caller sets `first[1:]` too."""
    check_shape(shape)
    check_spans(count)
    encoded = np.empty(AXES + math.prod(shape[:3]) + 1 + 2 * count, np.int32)
    encoded[: AXES + 1] = *shape, 0  # with `first[0]`
    spans = Spans(encoded)
    if spans.single:
        spans.first[:] = np.arange(count + 1, dtype=np.int32)
    return spans


def clamp_keys(bounds: Array, kv_len: int) -> Array:
    """Cut `bounds` to `0..kv_len`. `np.clip` would spend microseconds in Python."""
    return np.minimum(np.maximum(bounds, 0), kv_len)


def one_a_row(shape: Sequence[int], starts: Array | None, ends: Array) -> Spans:
    """Make one span for each row, from bounds in `0..kv_len` that broadcast to `shape[:3]`.

    If `starts` is `None`, every span starts at 0.
    """
    spans = allocate(shape, math.prod(shape[:3]))
    spans.ends.reshape(shape[:3])[...] = ends
    spans.starts.reshape(shape[:3])[...] = 0 if starts is None else starts
    if starts is not None:
        clear_empty(spans)
    return spans


def concatenate(shape: Sequence[int], source: Iterable[Spans]) -> Spans:
    """Return the rows of all parts in order, as spans of `shape`."""
    parts, count = [], 0
    for part in source:
        parts.append(part)
        count += part.count
        check_spans(count)
    if len(parts) == 1 and parts[0].shape == tuple(shape):
        return parts[0]
    spans = allocate(shape, count)
    row = at = 0
    for part in map(listed, parts):
        own = slice(at, at + part.count)
        spans.first[row + 1 : row + 1 + part.rows] = part.first[1:] + at
        spans.starts[own], spans.ends[own] = part.starts, part.ends
        row, at = row + part.rows, own.stop
    return spans


def copy_runs(target: Spans, source: Spans, first: Array, counts: Array) -> None:
    """Fill `target` with runs of the spans of `source`: `counts[n]` of them from `first[n]` on."""
    stops = counts.cumsum()
    shifts = first - (stops - counts)  # from a span's place in `target` to its place in `source`
    cuts = stops.searchsorted(np.arange(CHUNK_SPANS, target.count, CHUNK_SPANS)).tolist()
    done = 0
    for low, high in itertools.pairwise([0, *cuts, len(counts)]):
        places = shifts[low:high].repeat(counts[low:high])
        chunk = slice(done, done + len(places))
        places += np.arange(chunk.start, chunk.stop)
        target.starts[chunk] = source.starts[places]
        target.ends[chunk] = source.ends[places]
        done = chunk.stop


def to_line(spans: Spans) -> tuple[Array, Array]:
    """Return the start and the end of each span on the line that `line` describes."""
    origins = spans.owners()
    origins *= spans.shape[3] + 1
    return origins + spans.starts, np.add(origins, spans.ends, out=origins)


def cut_out(few: Spans, many: Spans, rows: Array) -> Spans:
    """Intersect each row `r` of `few` with row `rows[r]` of `many`.

    Each span of `few` copies the run of spans that it overlaps, and trims the run's two ends.
    """
    first, counts = _overlapping(few, many, rows)
    totals = np.add.reduceat(counts, few.first[:-1])
    empty = np.flatnonzero(totals == 0)
    fillers = few.first[empty]  # an empty row takes any one span, and clears it below
    first[fillers] = 0
    counts[fillers] = totals[empty] = 1
    spans = allocate(few.shape, int(totals.sum()))
    spans.first[1:] = totals.cumsum()
    copy_runs(spans, many, first, counts)
    live = counts > 0
    tails = counts[live].cumsum() - 1
    heads = tails - (counts[live] - 1)
    spans.starts[heads] = np.maximum(spans.starts[heads], few.starts[live])
    spans.ends[tails] = np.minimum(spans.ends[tails], few.ends[live])
    clear_rows(spans, empty)
    return spans


def _overlapping(few: Spans, many: Spans, rows: Array) -> tuple[Array, Array]:
    """Return the first span of `many` that each span of `few` overlaps, and how many it does."""
    starts, ends = to_line(many)
    origins = rows.astype(np.int64).repeat(few.first[1:] - few.first[:-1]) * (few.shape[3] + 1)
    first = ends.searchsorted(origins + few.starts, "right")
    return first, np.maximum(starts.searchsorted(origins + few.ends) - first, 0)


def _list_rows(shape: Sequence[int], pool: Spans, index: Array) -> Spans:
    """Write out the spans of the rows `index` of `pool`."""
    if pool.single:
        spans = allocate(shape, len(index))
        spans.starts[:], spans.ends[:] = pool.starts[index], pool.ends[index]
        return spans
    counts = row_sizes(pool, index)
    spans = allocate(shape, int(counts.sum()))
    counts.cumsum(out=spans.first[1:])
    copy_runs(spans, pool, pool.first[index], counts)
    return spans


def row_sizes(pool: Spans, index: Array) -> Array:
    """Return how many spans each of the rows `index` has."""
    return pool.first[1:][index] - pool.first[index]


def from_rows(shape: Sequence[int], source: Spans, index: Array) -> Spans:
    """Return spans whose row `r` is row `index[r]` of `source`.

    The rows are shared if that saves half of the memory.
    """
    if isinstance(source, Clipped):
        unclipped = from_rows(shape, source.unclipped, index)
        return clip(unclipped, from_rows(shape, source.bounds, index))
    if isinstance(source, Shared):
        index, source = source.index[index], source.pool
    if not source.single:
        count = int(row_sizes(source, index).sum())
        if count > len(index) + len(source.encoded):
            return Shared(shape, source, index, count)
    return _list_rows(shape, source, index)


def clip(spans: Spans, bounds: Spans) -> Spans:
    """Cut each row of `spans` to the one span that it has in `bounds`, which has the same shape.

    Shared rows stay shared if that saves half of the memory.
    """
    if not isinstance(spans, Shared):
        return cut_out(bounds, spans, np.arange(spans.rows))
    _, counts = _overlapping(bounds, spans.pool, spans.index)
    count = int(np.maximum(counts, 1).sum())
    if count > len(bounds.encoded) + len(spans.encoded):
        return Clipped(spans, bounds, count)
    return cut_out(bounds, spans.pool, spans.index)


def listed(spans: Spans) -> Spans:
    """Return the same cells with every row's spans written out."""
    if isinstance(spans, Clipped):
        return cut_out(spans.bounds, spans.unclipped.pool, spans.unclipped.index)
    return _list_rows(spans.shape, spans.pool, spans.index) if isinstance(spans, Shared) else spans


def source_rows(spans: Spans, shape: Sequence[int]) -> Array:
    """Return, for each row of `shape`, the row of `spans` that broadcasts to it."""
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


def with_pool(spans: Shared, pool: Spans) -> Spans:
    """Return `spans` with their pool replaced by `pool`, the result of a row-wise operation."""
    return from_rows((*spans.shape[:3], pool.shape[3]), pool, spans.index)


def without_empty(shape: Sequence[int], first: Array, starts: Array, ends: Array) -> Spans:
    """Drop the empty spans from rows that have at least one span each, and are otherwise sorted."""
    kept = starts < ends
    counts = np.add.reduceat(kept, first[:-1], dtype=np.int32)
    empty = np.flatnonzero(counts == 0)
    kept[first[empty]], counts[empty] = True, 1
    spans = allocate(shape, int(counts.sum()))
    counts.cumsum(out=spans.first[1:])
    spans.starts[:] = starts[kept]
    spans.ends[:] = ends[kept]
    clear_rows(spans, empty)
    return spans


def clear_empty(spans: Spans) -> None:
    """Write each empty span as `0:0`."""
    empty = spans.starts >= spans.ends
    if np.count_nonzero(empty):
        spans.starts[empty] = spans.ends[empty] = 0


def clear_rows(spans: Spans, rows: Array) -> None:
    """Empty `rows`, which have one span each."""
    places = spans.first[rows]
    spans.starts[places] = spans.ends[places] = 0
