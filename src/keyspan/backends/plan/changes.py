"""Reading one tile of a mask as its *changes*: the keys at which its row bitmask changes.

A change holds the key and the new bitmask, and the last one is to the bitmask 0. Every form of a
mask is read as this list first, so a plan depends on the visible cells alone. Each function here
writes to `changes`, and returns how many it wrote.
"""

from typing import NamedTuple

import numpy as np

from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE, bit_range
from keyspan.mask.spans import Array

CHANGE_FIELDS = np.dtype([("key", np.int64), ("bitmask", np.int64)])

_SWEEP_KEYS = 128  # keys whose changes are collected at once
_PAST_ALL_KEYS = 2**40

# Each start and end of a span is an *edge*, whose number is `2 * span`, or one more for an end.
# A cursor goes through the edges of one row of spans, which some rows of the tile have.
_CURSOR_FIELDS = np.dtype(
    [
        ("edge", np.int64),  # the next one
        ("edges_end", np.int64),
        ("key", np.int64),  # where the next edge is
        ("rows", np.int64),  # a bitmask of those rows, which each edge toggles
    ]
)


class SpanArrays(NamedTuple):
    """A mask as `Spans` holds it."""

    first: Array
    starts: Array
    ends: Array


class SharedRows(NamedTuple):
    """Row `r` of a mask is row `source_rows[r]` of its spans, cut to `lows[r]:highs[r]`."""

    source_rows: Array
    lows: Array
    highs: Array


class BoolCells(NamedTuple):
    """A mask as a byte for each cell. A row's keys are adjacent."""

    flat: Array
    batch_stride: int
    head_stride: int
    row_stride: int


@inner
def changes_of_cells(flat: Array, row_stride: int, rows: int, changes: Array, line: Array) -> int:
    """Write the changes of the tile whose cells start `flat`, and return their number.

    `line` is scratch for a bitmask for each key, and one more.
    """
    kv_len = len(line) - 1
    for key in range(kv_len + 1):
        line[key] = 0
    for r in range(rows if row_stride else 1):
        cells = flat[r * row_stride :]
        bits = 1 << r if row_stride else bit_range(0, rows)
        for key in range(kv_len):
            line[key] |= bits * min(cells[key], 1)  # a branch would be mispredicted
    count = 0
    bitmask = 0
    for key in range(kv_len + 1):
        # Each key is written, and kept only if it is a change. A branch would be mispredicted.
        changes[count].key = key
        changes[count].bitmask = line[key]
        count += line[key] != bitmask
        bitmask = line[key]
    return count


@inner
def new_sweep() -> tuple[Array, Array]:
    """The scratch for reading spans: cursors, and for each key of a sweep the rows that toggle."""
    return np.empty(TILE, _CURSOR_FIELDS), np.zeros(_SWEEP_KEYS, np.int64)


@inner
def _edge_key(starts: Array, ends: Array, edge: int, edges_end: int) -> int:
    if edge >= edges_end:
        return _PAST_ALL_KEYS
    return ends[edge >> 1] if edge & 1 else starts[edge >> 1]


@inner
def _merge_edges(starts: Array, ends: Array, cursors: Array, toggles: Array, changes: Array) -> int:
    """Merge the cursors' edges, by sweeping along the keys `_SWEEP_KEYS` at a time."""
    for cursor in cursors:
        cursor.key = _edge_key(starts, ends, cursor.edge, cursor.edges_end)
    count = 0
    bitmask = 0
    while True:
        sweep_start = _PAST_ALL_KEYS
        for cursor in cursors:
            sweep_start = min(sweep_start, cursor.key)
        if sweep_start == _PAST_ALL_KEYS:
            return count
        last_toggle = 0
        for cursor in cursors:
            edge = cursor.edge
            key = cursor.key
            while key < sweep_start + _SWEEP_KEYS:
                toggles[key - sweep_start] ^= cursor.rows
                last_toggle = max(last_toggle, key - sweep_start)
                edge += 1
                key = _edge_key(starts, ends, edge, cursor.edges_end)
            cursor.edge = edge
            cursor.key = key
        for offset in range(last_toggle + 1):
            if toggles[offset]:
                bitmask ^= toggles[offset]
                toggles[offset] = 0
                changes[count].key = sweep_start + offset
                changes[count].bitmask = bitmask
                count += 1


@inner
def changes_of_spans(
    spans: SpanArrays, row: int, rows: int, cursors: Array, toggles: Array, changes: Array
) -> int:
    """Read the tile that starts at the mask's `row`."""
    for r in range(rows):
        cursors[r].edge = 2 * spans.first[row + r]
        cursors[r].edges_end = 2 * spans.first[row + r + 1]
        cursors[r].rows = 1 << r
    return _merge_edges(spans.starts, spans.ends, cursors[:rows], toggles, changes)


@inner
def point_at_shared_rows(spans: SpanArrays, source_rows: Array, cursors: Array) -> Array:
    """Give each distinct row of spans in a tile's `source_rows` one cursor, and return those."""
    count = 0
    for r in range(len(source_rows)):
        first_edge = 2 * spans.first[source_rows[r]]
        own = 0
        while own < count and cursors[own].edge != first_edge:
            own += 1
        if own == count:
            cursors[own].edge = first_edge
            cursors[own].edges_end = 2 * spans.first[source_rows[r] + 1]
            cursors[own].rows = 0
            count += 1
        cursors[own].rows |= 1 << r
    return cursors[:count]


@inner
def first_above(keys: Array, low: int, high: int, key: int) -> int:
    """The first place in `low:high` where `keys`, which rise there, are above `key`."""
    while low < high:
        middle = (low + high) // 2
        if keys[middle] > key:
            high = middle
        else:
            low = middle + 1
    return low


@inner
def changes_of_shared_rows(
    spans: SpanArrays, cursors: Array, toggles: Array, key: int, key_end: int, changes: Array
) -> int:
    """Read those of the cursors' spans that reach into `key:key_end`."""
    for cursor in cursors:
        span, span_end = cursor.edge >> 1, cursor.edges_end >> 1
        cursor.edge = 2 * first_above(spans.ends, span, span_end, key)
        cursor.edges_end = 2 * first_above(spans.starts, span, span_end, key_end - 1)
    return _merge_edges(spans.starts, spans.ends, cursors, toggles, changes)


@inner
def changes_of_bounds(
    lows: Array, highs: Array, cursors: Array, toggles: Array, changes: Array
) -> int:
    """Read a tile whose row `r` sees the keys `lows[r]:highs[r]`."""
    for r in range(len(lows)):
        cursors[r].edge = 2 * r
        cursors[r].edges_end = 2 * (r + 1)
        cursors[r].rows = 1 << r
    return _merge_edges(lows, highs, cursors[: len(lows)], toggles, changes)


@inner
def changes_of_both(a: Array, b: Array, changes: Array) -> int:
    """Read the cells that are visible in both of two lists of changes."""
    count = in_a = in_b = 0
    bitmask = a_bitmask = b_bitmask = 0
    while in_a < len(a) and in_b < len(b):
        key = min(a[in_a].key, b[in_b].key)
        if a[in_a].key == key:
            a_bitmask = a[in_a].bitmask
            in_a += 1
        if b[in_b].key == key:
            b_bitmask = b[in_b].bitmask
            in_b += 1
        if a_bitmask & b_bitmask != bitmask:
            bitmask = a_bitmask & b_bitmask
            changes[count].key = key
            changes[count].bitmask = bitmask
            count += 1
    return count
