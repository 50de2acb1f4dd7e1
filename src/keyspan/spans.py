"""Algebra on sorted half-open intervals of keys, in NumPy, with no loop over rows."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from keyspan.limits import check_shape, check_spans

Array = NDArray[Any]
Shape = tuple[int, int, int, int]
T = TypeVar("T")

_CHUNK_CELLS = 2**22  # dense rows are read this many cells at a time


class Spans:
    """The visible keys of every row of a `(batch, heads, q_len, kv_len)` mask.

    Row `r` owns `starts[i]:ends[i]` for `i` in `first[r]:first[r + 1]`. Its spans are sorted, and
    neither touch nor are empty, except that a row which sees nothing owns the one span `0:0`. So
    equal masks have equal arrays, and most masks have exactly one span a row.

    The arrays are views of `packed`: the shape, `first`, `starts` and `ends`, as int32.
    """

    def __init__(self, packed: Array) -> None:
        self.packed = packed
        self.shape: Shape = tuple(packed[:4].tolist())
        self.rows = rows = math.prod(self.shape[:3])
        count = (len(packed) - rows - 5) // 2
        self.first = packed[4 : rows + 5]
        self.starts = packed[rows + 5 : rows + 5 + count]
        self.ends = packed[rows + 5 + count :]
        self.single = count == rows
        self._derived: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, derive: Callable[[], T]) -> T:
        """`derive()`, computed once for these spans. Plans are kept here."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    def owners(self) -> Array:
        """The row of each span."""
        rows = np.arange(self.rows)
        return rows if self.single else np.repeat(rows, np.diff(self.first))


def _allocate(shape: Sequence[int], count: int) -> Spans:
    check_shape(shape)
    check_spans(count)
    packed = np.empty(math.prod(shape[:3]) + 5 + 2 * count, np.int32)
    packed[:4] = shape
    spans = Spans(packed)
    if spans.single:
        spans.first[:] = np.arange(count + 1, dtype=np.int32)
    return spans


def _one_a_row(shape: Sequence[int], starts: Array, ends: Array) -> Spans:
    """From bounds that broadcast to `shape[:3]`."""
    spans = _allocate(shape, math.prod(shape[:3]))
    live = starts < ends
    spans.starts.reshape(shape[:3])[...] = starts * live
    spans.ends.reshape(shape[:3])[...] = ends * live
    return spans


# Rows are laid end to end on one line, a key apart so that their spans never touch.
# Then one sort serves all rows.


def _to_line(spans: Spans) -> tuple[Array, Array]:
    origins = spans.owners() * (spans.shape[3] + 1)
    return origins + spans.starts, origins + spans.ends


def _from_line(shape: Sequence[int], starts: Array, ends: Array) -> Spans:
    """From sorted spans that do not touch. Empty ones are dropped."""
    live = starts < ends
    starts, ends = starts[live], ends[live]
    owners = starts // (shape[3] + 1)
    counts = np.bincount(owners, minlength=math.prod(shape[:3]))
    empty_so_far = np.cumsum(counts == 0)
    spans = _allocate(shape, len(starts) + int(np.count_nonzero(counts == 0)))
    spans.first[0] = 0
    spans.first[1:] = np.cumsum(counts) + empty_so_far
    places, origins = np.arange(len(starts)) + empty_so_far[owners], owners * (shape[3] + 1)
    spans.starts[:] = spans.ends[:] = 0
    spans.starts[places], spans.ends[places] = starts - origins, ends - origins
    return spans


def _sorted(*parts: Array) -> Array:
    return np.sort(np.concatenate(parts), kind="stable")  # linear on runs that are in order


def _merged(shape: Sequence[int], starts: Array, ends: Array) -> Spans:
    """From spans on the line that may be unsorted, overlapping or empty."""
    live = starts < ends
    starts, ends = _sorted(starts[live]), _sorted(ends[live])
    apart = np.ones(len(starts) + 1, bool)
    apart[1:-1] = starts[1:] > ends[:-1]
    return _from_line(shape, starts[apart[:-1]], ends[apart[1:]])


def between(starts: Array, ends: Array, kv_len: int) -> Spans:
    """From any bounds that broadcast to `(batch, heads, q_len, spans)`, cut to `0..kv_len`."""
    *rows, count = np.broadcast(starts, ends).shape
    shape = (*rows, kv_len)
    check_shape(shape)
    check_spans(math.prod(rows) * count)
    starts, ends = np.maximum(starts, 0), np.minimum(ends, kv_len)
    if count == 1:
        return _one_a_row(shape, starts[..., 0], ends[..., 0])
    origins = np.arange(math.prod(rows)).reshape(*rows, 1) * (kv_len + 1)
    return _merged(shape, (origins + starts).ravel(), (origins + ends).ravel())


def from_dense(allowed: Array) -> Spans:
    """From a 4-D bool array."""
    shape = allowed.shape
    check_shape(shape)
    rows, kv_len = math.prod(shape[:3]), shape[3]
    step = max(1, _CHUNK_CELLS // (kv_len + 1))
    edges, count = [np.empty(0, np.int64)], 0
    for row in range(0, rows, step):
        part = allowed[np.unravel_index(np.arange(row, min(row + step, rows)), shape[:3])]
        line = np.zeros(len(part) * (kv_len + 1) + 1, bool)
        line[1:].reshape(len(part), kv_len + 1)[:, :kv_len] = part
        edges.append(np.flatnonzero(line[1:] != line[:-1]) + row * (kv_len + 1))
        count += len(edges[-1]) // 2
        check_spans(count)
    bounds = np.concatenate(edges)
    return _from_line(shape, bounds[::2], bounds[1::2])


def _gather(shape: Sequence[int], starts: Array, ends: Array, first: Array, counts: Array) -> Spans:
    """Row `r` takes `counts[r]` spans from the pool, from `first[r]` on."""
    spans = _allocate(shape, int(counts.sum()))
    if not spans.single:
        spans.first[0] = 0
        np.cumsum(counts, out=spans.first[1:])
        first = np.repeat(first - spans.first[:-1], counts) + np.arange(len(spans.starts))
    spans.starts[:], spans.ends[:] = starts[first], ends[first]
    return spans


def _take_rows(spans: Spans, rows: Array) -> Spans:
    """`rows` is a `(batch, heads, q_len)` array of row numbers."""
    shape = (*rows.shape, spans.shape[3])
    check_shape(shape)
    first = spans.first[:-1][rows].ravel()
    return _gather(shape, spans.starts, spans.ends, first, spans.first[1:][rows].ravel() - first)


def _row_numbers(spans: Spans) -> Array:
    return np.arange(spans.rows).reshape(spans.shape[:3])


def expand(spans: Spans, shape: Sequence[int]) -> Spans:
    """Repeat the rows along axes of size 1."""
    if spans.shape == tuple(shape):
        return spans
    return _take_rows(spans, np.broadcast_to(_row_numbers(spans), shape[:3]))


def take(spans: Spans, axis: int, index: Array) -> Spans:
    """Select along the batch, the heads or the queries."""
    check_shape([len(index) if i == axis else size for i, size in enumerate(spans.shape)])
    return _take_rows(spans, _row_numbers(spans).take(index, axis))


def take_keys(spans: Spans, index: Array | range) -> Spans:
    """Keep the keys in `index`, which rises."""

    def rank(keys: Array) -> Array:
        if isinstance(index, range):
            return np.clip(-((index.start - keys.astype(np.int64)) // index.step), 0, len(index))
        return np.searchsorted(index, keys)

    rows, starts, ends = spans.shape[:3], rank(spans.starts), rank(spans.ends)
    if spans.single:
        return _one_a_row((*rows, len(index)), starts.reshape(rows), ends.reshape(rows))
    origins = spans.owners() * (len(index) + 1)
    return _merged((*rows, len(index)), origins + starts, origins + ends)


def join(parts: Sequence[Spans]) -> Spans:
    """Concatenate along the batch."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    spans = _allocate(shape, sum(len(part.starts) for part in parts))
    spans.first[0] = 0
    np.cumsum(np.concatenate([np.diff(part.first) for part in parts]), out=spans.first[1:])
    np.concatenate([part.starts for part in parts], out=spans.starts)
    np.concatenate([part.ends for part in parts], out=spans.ends)
    return spans


def pieces(shape: Sequence[int], rows: int) -> Iterator[tuple[slice, ...]]:
    """Slices of `(batch, heads, q_len)` that cover it in order, at most `rows` rows at a time."""
    steps = [max(1, rows // max(math.prod(shape[axis + 1 : 3]), 1)) for axis in range(3)]
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape[:3], steps, strict=True)
    ]
    return itertools.product(*cuts)


def concatenate(shape: Sequence[int], source: Iterable[Spans]) -> Spans:
    """The rows of all parts, in order."""
    parts, count = [], 0
    for part in source:
        parts.append(part)
        check_spans(count := count + len(part.starts))
    spans, row, at = _allocate(shape, count), 0, 0
    spans.first[0] = 0
    for part in parts:
        own = slice(at, at + len(part.starts))
        spans.first[row + 1 : row + 1 + part.rows] = part.first[1:] + at
        spans.starts[own], spans.ends[own] = part.starts, part.ends
        row, at = row + part.rows, own.stop
    return spans


def ancestors(parents: Array, kv_len: int) -> Spans:
    """Each node sees the keys before the nodes, its ancestors and itself. Parents come first."""
    batch, nodes = parents.shape
    own, cached = np.arange(nodes), kv_len - nodes
    # A node whose parent is the key before it lengthens its parent's last span.
    heads = np.maximum.accumulate(np.where(parents == own - 1, 0, own), 1)
    above = np.take_along_axis(parents, heads, 1)
    starts, ends = np.where(heads == 0, 0, heads + cached).ravel(), np.tile(own + cached + 1, batch)
    prefix, nothing = batch * nodes, batch * nodes + 1  # two more links close every chain
    top = np.where((heads > 0) & (cached > 0), prefix, nothing)
    links = np.where(above < 0, top, above + np.arange(batch)[:, None] * nodes).ravel()
    starts, ends = np.append(starts, 0), np.append(ends, cached)
    links = np.append(links, [nothing, nothing])
    counts, jumps = (np.arange(len(links)) != nothing).astype(np.int64), links
    while (jumps != nothing).any():  # each round doubles the links that are counted
        counts, jumps = counts + counts[jumps], jumps[jumps]
    spans = _allocate((batch, 1, nodes, kv_len), int(counts[:prefix].sum()))
    spans.first[0], spans.first[1:] = 0, counts[:prefix].cumsum()
    places, at = spans.first[1:] - 1, np.arange(prefix)
    while len(at):  # every row's last span, then the one before it
        spans.starts[places], spans.ends[places] = starts[at], ends[at]
        more = links[at] != nothing
        places, at = places[more] - 1, links[at[more]]
    return spans


def _both_on_line(a: Spans, b: Spans, shape: Sequence[int]) -> tuple[Array, Array]:
    (a_starts, a_ends), (b_starts, b_ends) = _to_line(expand(a, shape)), _to_line(expand(b, shape))
    return _sorted(a_starts, b_starts), _sorted(a_ends, b_ends)


def intersection(a: Spans, b: Spans, shape: Sequence[int]) -> Spans:
    """The cells in both. `shape` is the one that they broadcast to."""
    if a.single and b.single:
        starts = np.maximum(a.starts.reshape(a.shape[:3]), b.starts.reshape(b.shape[:3]))
        ends = np.minimum(a.ends.reshape(a.shape[:3]), b.ends.reshape(b.shape[:3]))
        return _one_a_row(shape, starts, ends)
    starts, ends = _both_on_line(a, b, shape)
    return _from_line(shape, starts[1:], ends[:-1])  # where two are open at once


def union(a: Spans, b: Spans, shape: Sequence[int]) -> Spans:
    """The cells in either. `shape` is the one that they broadcast to."""
    return _merged(shape, *_both_on_line(a, b, shape))


def complement(spans: Spans) -> Spans:
    starts, ends = _to_line(spans)
    origins = np.arange(spans.rows) * (spans.shape[3] + 1)
    return _from_line(
        spans.shape, _sorted(origins, ends), _sorted(starts, origins + spans.shape[3])
    )


def _equal_stretches(ids: Array) -> tuple[Array, Array, Array, Array]:
    """The sequence, start, length and id of each stretch of equal values in a 2-D array."""
    opens = np.ones(ids.size + 1, bool)
    opens[:-1].reshape(ids.shape)[:, 1:] = ids[:, 1:] != ids[:, :-1]
    places = np.flatnonzero(opens)
    sequences, starts = np.divmod(places[:-1], max(ids.shape[1], 1))
    return sequences, starts, places[1:] - places[:-1], ids[sequences, starts]


def matching(query_ids: Array, key_ids: Array, pad: int | None) -> Spans:
    """Each query sees the keys of its sequence that have its id, unless that is `pad`."""
    sequences, starts, lengths, ids = _equal_stretches(key_ids)
    asking, _, repeats, wanted = _equal_stretches(query_ids)
    names = np.sort(np.concatenate([ids, wanted]))
    groups = sequences * len(names) + names.searchsorted(ids)
    order = groups.argsort(kind="stable")
    groups, asked = groups[order], asking * len(names) + names.searchsorted(wanted)
    first = groups.searchsorted(asked)
    counts = groups.searchsorted(asked, "right") - first
    pool = np.zeros((2, len(order) + 1), np.int32)  # it ends in the empty span
    pool[0, :-1], pool[1, :-1] = starts[order], (starts + lengths)[order]
    empty = (counts == 0) if pad is None else (counts == 0) | (wanted == pad)
    first[empty], counts[empty] = len(order), 1
    shape = (len(key_ids), 1, query_ids.shape[1], key_ids.shape[1])
    return _gather(shape, pool[0], pool[1], first.repeat(repeats), counts.repeat(repeats))


def to_dense(spans: Spans) -> Array:
    origins = spans.owners() * spans.shape[3]
    bounds = np.stack([origins + spans.starts, origins + spans.ends], 1).ravel()
    lengths = np.diff(bounds, prepend=0, append=math.prod(spans.shape))
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(spans.shape)


def to_padded(spans: Spans) -> Array:
    """Starts and ends as `(2, batch, heads, q_len, most spans in a row)`, padded with `0:0`."""
    most, owners = int(np.diff(spans.first).max(initial=1)), spans.owners()
    check_spans(spans.rows * most)
    bounds = np.zeros((2, spans.rows, most), np.int64)
    bounds[:, owners, np.arange(len(owners)) - spans.first[owners]] = spans.starts, spans.ends
    return bounds.reshape(2, *spans.shape[:3], most)


def row_counts(spans: Spans) -> Array:
    """How many keys each row sees."""
    counts = (spans.ends - spans.starts).astype(np.int64)
    if not spans.single:
        counts = np.add.reduceat(counts, spans.first[:-1])
    return counts.reshape(spans.shape[:3])


def key_counts(spans: Spans) -> Array:
    """How many rows see each key."""
    batch, heads, q_len, kv_len = spans.shape
    origins, size = spans.owners() // max(q_len, 1) * (kv_len + 1), batch * heads * (kv_len + 1)
    steps = np.bincount(origins + spans.starts, minlength=size)
    steps -= np.bincount(origins + spans.ends, minlength=size)
    return steps.reshape(batch, heads, kv_len + 1)[..., :-1].cumsum(2)


def parse(packed: Array) -> Spans:
    """Copy a packed array of unknown origin, and check all that a kernel relies on."""

    def require(sound: Any, fault: str) -> None:
        if not sound:
            raise ValueError(f"This mask's data is damaged: {fault}. Build the mask again.")

    require(packed.dtype == np.int32 and packed.ndim == 1, "it is not a vector of int32")
    require(len(packed) >= 5 and packed[:4].min() >= 0, "it has no shape")
    spans = Spans(packed.copy())
    check_shape(spans.shape)
    first, starts, ends = spans.first.astype(np.int64), spans.starts, spans.ends
    require(len(first) == spans.rows + 1 and len(starts) == len(ends), "its size is wrong")
    counts = np.diff(first)
    require(first[0] == 0 and first[-1] == len(starts) and (counts > 0).all(), "rows overlap")
    require((starts >= 0).all() and (ends <= spans.shape[3]).all(), "a span is outside the keys")
    nothing = (starts == 0) & (ends == 0) & np.repeat(counts == 1, counts)
    require(((starts < ends) | nothing).all(), "a span is empty")
    starts, ends = _to_line(spans)
    require((starts[1:] > ends[:-1]).all(), "spans are out of order")
    return spans
