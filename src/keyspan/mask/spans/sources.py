"""Makes spans from bounds, from bool cells, from document ids and from trees."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from keyspan.mask.limits import check_shape, check_spans
from keyspan.mask.spans.line import from_line, merged
from keyspan.mask.spans.store import (
    CHUNK_SPANS,
    Array,
    Spans,
    allocate,
    clamp_keys,
    concatenate,
    expand,
    from_rows,
    one_a_row,
)

_CHUNK_CELLS = 2**20


def row_chunks(shape: Sequence[int], rows: int) -> Iterator[tuple[slice, ...]]:
    """Cover `(batch, heads, q_len)` in order with slices of at most `rows` rows."""
    steps = [max(1, rows // max(math.prod(shape[axis + 1 : 3]), 1)) for axis in range(3)]
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape[:3], steps, strict=True)
    ]
    return itertools.product(*cuts)


def between(starts: Array, ends: Array, kv_len: int) -> Spans:
    """Make spans from any bounds that broadcast to `(batch, heads, q_len, spans)`."""
    *rows, count = np.broadcast(starts, ends).shape
    shape = (*rows, kv_len)
    check_shape(shape)
    check_spans(math.prod(rows) * count)
    if count == 1:
        return one_a_row(
            shape, clamp_keys(starts[..., 0], kv_len), clamp_keys(ends[..., 0], kv_len)
        )
    starts, ends = np.broadcast_arrays(starts, ends)
    parts = row_chunks(shape, CHUNK_SPANS // max(count, 1))
    return concatenate(shape, (_from_bounds(starts[part], ends[part], kv_len) for part in parts))


def _from_bounds(starts: Array, ends: Array, kv_len: int) -> Spans:
    rows = starts.shape[:3]
    origins = np.arange(math.prod(rows)).reshape(*rows, 1) * (kv_len + 1)
    starts, ends = origins + clamp_keys(starts, kv_len), origins + clamp_keys(ends, kv_len)
    return merged((*rows, kv_len), starts.ravel(), ends.ravel())


def from_dense(allowed: Array) -> Spans:
    """Make spans from a 4-D bool array. Cells that it repeats by broadcasting are read once."""
    shape = allowed.shape
    check_shape(shape)
    if shape[3] > 1 and not allowed.strides[3]:
        return one_a_row(shape, None, allowed[..., 0] * shape[3])
    if allowed.size <= _CHUNK_CELLS:
        return _from_cells(allowed)
    distinct = allowed[tuple(slice(None if step else 1) for step in allowed.strides)]
    parts = row_chunks(distinct.shape, _CHUNK_CELLS // shape[3])
    spans = concatenate(distinct.shape, (_from_cells(distinct[part]) for part in parts))
    return expand(spans, shape)


def _from_cells(allowed: Array) -> Spans:
    """Find the spans as the places on the line where the cells change."""
    *rows, kv_len = allowed.shape
    line = np.zeros(math.prod(rows) * (kv_len + 1) + 1, bool)
    line[1:].reshape(*rows, kv_len + 1)[..., :kv_len] = allowed
    (edges,) = (line[1:] != line[:-1]).nonzero()
    return from_line(allowed.shape, edges[::2], edges[1::2])


def _equal_runs(ids: Array) -> tuple[Array, Array, Array, Array]:
    """Return the sequence, start, length and id of each run of equal values in a 2-D array."""
    flat, length = ids.ravel(), ids.shape[1] or 1
    opens = np.empty(len(flat) + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=opens[1:-1])
    opens[::length] = True
    (places,) = opens.nonzero()
    sequences, starts = np.divmod(places[:-1], length)
    return sequences, starts, places[1:] - places[:-1], flat[places[:-1]]


def matching(query_ids: Array, key_ids: Array, pad: int | None) -> Spans:
    """Each query sees the keys of its sequence that have its id, unless that is `pad`."""
    sequences, starts, lengths, ids = _equal_runs(key_ids)
    query_sequences, _, query_lengths, wanted = _equal_runs(query_ids)
    # A document is an id within a sequence. Number them, and sort the runs of keys by document.
    all_ids = np.sort(np.concatenate([ids, wanted]))
    documents = sequences * len(all_ids) + all_ids.searchsorted(ids)
    order = documents.argsort(kind="stable")
    documents, first = np.unique(documents[order], return_index=True)
    # The pool has one row for each document, and a last one that is empty.
    empty_row = len(documents)
    pool = allocate((1, 1, empty_row + 1, key_ids.shape[1]), len(order) + 1)
    pool.first[:-2] = first
    pool.first[-2:] = len(order), len(order) + 1
    pool.starts[:-1] = starts[order]
    pool.ends[:-1] = (starts + lengths)[order]
    pool.starts[-1] = pool.ends[-1] = 0
    asked = query_sequences * len(all_ids) + all_ids.searchsorted(wanted)
    index = documents.searchsorted(asked)
    absent = index == documents.searchsorted(asked, "right")
    index[absent | (wanted == pad)] = empty_row
    shape = (len(key_ids), 1, query_ids.shape[1], key_ids.shape[1])
    return from_rows(shape, pool, index.repeat(query_lengths))


def own_documents(ids: Array, q_len: int, pad: int | None) -> Spans:
    """Do what `matching` does, for queries that are the last `q_len` keys."""
    batch, kv_len = ids.shape
    sequences, starts, lengths, names = _equal_runs(ids)
    bounds = np.array([starts, starts + lengths], np.int32)
    if pad is not None:
        real = names != pad
        sequences, names, bounds = sequences[real], names[real], bounds * real
    if np.count_nonzero((names[1:] <= names[:-1]) & (sequences[1:] == sequences[:-1])):
        return matching(ids[:, kv_len - q_len :], ids, pad)
    # The ids rise, so none comes back and each run is a whole document.
    spans = allocate((batch, 1, q_len, kv_len), batch * q_len)
    bounds = bounds.repeat(lengths, 1).reshape(2, batch, kv_len)[..., kv_len - q_len :]
    spans.starts[:], spans.ends[:] = bounds.reshape(2, batch * q_len)
    return spans


def ancestors(parents: Array, kv_len: int) -> Spans:
    """Each node sees the keys before the nodes, its ancestors and itself. Parents come first."""
    batch, nodes = parents.shape
    starts, ends, links = _chains(parents, kv_len - nodes)
    rows, stop = batch * nodes, len(links) - 1
    # Count each node's spans by pointer jumping.
    counts = (np.arange(len(links)) != stop).astype(np.int64)
    jumps = links
    while (jumps != stop).any():  # each round doubles the links that are counted
        counts, jumps = counts + counts[jumps], jumps[jumps]
    spans = allocate((batch, 1, nodes, kv_len), int(counts[:rows].sum()))
    spans.first[1:] = counts[:rows].cumsum()
    places, at = spans.first[1:] - 1, np.arange(rows)
    while len(at):  # every row's last span, then the one before it
        spans.starts[places], spans.ends[places] = starts[at], ends[at]
        more = links[at] != stop
        places, at = places[more] - 1, links[at[more]]
    return spans


def _chains(parents: Array, cached: int) -> tuple[Array, Array, Array]:
    """Return each node's last span, and a link to the node whose spans come before it.

    Two more entries close the chains: the cache, and a stop that links to itself.
    """
    batch, nodes = parents.shape
    own, cache, stop = np.arange(nodes), batch * nodes, batch * nodes + 1
    # A node whose parent is the key before it lengthens its parent's last span.
    heads = np.maximum.accumulate(np.where(parents == own - 1, 0, own), 1)
    above = np.take_along_axis(parents, heads, 1)
    above_root = np.where((heads > 0) & (cached > 0), cache, stop)
    links = np.where(above < 0, above_root, above + np.arange(batch)[:, None] * nodes)
    starts, ends = np.where(heads == 0, 0, heads + cached), np.tile(own + cached + 1, batch)
    return np.append(starts, 0), np.append(ends, cached), np.append(links, [stop, stop])
