"""Building a plan, in Numba.

    for each tile:
        changes = the keys at which its row bitmask changes, each with the new bitmask
        for each run of keys between two changes, unless no row sees it:
            if it is long: make it a stretch whose keys share one bitmask
            else: gather the short runs that follow into a stretch with a bitmask for each key

Spans and bool tensors both become that list of changes first, so a plan depends on the visible
cells alone. The last change of a tile is to the bitmask 0.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from keyspan.backends.jit import entry, inner
from keyspan.backends.plan.layout import (
    FULL,
    STRETCH_FIELDS,
    TILE,
    TILE_FIELDS,
    TILE_WORK,
    bit_range,
)
from keyspan.mask.spans import Array, Shape

_LONG_RUN = 64  # this many keys with one bitmask share it, so a plan does not grow with the keys
_SHORT_RUN = 8  # fewer keys than this cost less in their neighbours' stretch than in their own
_KEY_MULTIPLE = 16  # a long run leaves what it has over a multiple of this to the next stretch
_SWEEP_KEYS = 128  # keys whose changes are collected at once
_PAST_ALL_KEYS = 2**40

_CHANGE_FIELDS = np.dtype([("key", np.int64), ("bitmask", np.int64)])
_STRETCHES, _BITMASKS = 0, 1  # in `used`, which counts how many of each have been written


class SpanArrays(NamedTuple):
    """A mask as `Spans` holds it."""

    first: Array
    starts: Array
    ends: Array


class Cells(NamedTuple):
    """A mask as a byte for each cell. A row's keys are adjacent."""

    flat: Array
    batch_stride: int
    head_stride: int
    row_stride: int


@inner
def _changes_of_spans(spans: SpanArrays, row: int, rows: int, changes: Array, state: Array) -> int:
    """Write the changes of the tile that starts at the mask's `row`, and return their number.

    Each start and end of a span is an *edge*, which toggles its row's bit. The rows' edges are
    merged by sweeping along the keys, `_SWEEP_KEYS` at a time. `state` is scratch.
    """
    first, starts, ends = spans
    next_edge = state[0]  # for each row: `2 * span` for a start, and one more for an end
    next_key = state[1]  # the key of that edge
    toggles = state[2]  # for each key of a sweep; all 0 between sweeps
    for r in range(rows):
        next_edge[r] = 2 * first[row + r]
        next_key[r] = starts[first[row + r]]
    count = 0
    bitmask = 0
    while True:
        sweep_start = _PAST_ALL_KEYS
        for r in range(rows):
            sweep_start = min(sweep_start, next_key[r])
        if sweep_start == _PAST_ALL_KEYS:
            return count
        last_toggle = 0
        for r in range(rows):
            edge = next_edge[r]
            key = next_key[r]
            edges_end = 2 * first[row + r + 1]
            while key < sweep_start + _SWEEP_KEYS:
                toggles[key - sweep_start] ^= 1 << r
                last_toggle = max(last_toggle, key - sweep_start)
                edge += 1
                if edge == edges_end:
                    key = _PAST_ALL_KEYS
                else:
                    key = ends[edge >> 1] if edge & 1 else starts[edge >> 1]
            next_edge[r] = edge
            next_key[r] = key
        for offset in range(last_toggle + 1):
            if toggles[offset]:
                bitmask ^= toggles[offset]
                toggles[offset] = 0
                changes[count].key = sweep_start + offset
                changes[count].bitmask = bitmask
                count += 1


@inner
def _changes_of_cells(flat: Array, row_stride: int, rows: int, changes: Array, line: Array) -> int:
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
            line[key] |= bits if cells[key] else 0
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
def _row_range(bitmask: int, grain: int) -> int:
    """The rows from a bitmask's first to its last, widened to whole grains, as a bitmask."""
    low = trailing_zeros(bitmask) & -grain
    high = (TILE - leading_zeros(bitmask) + grain - 1) & -grain
    return bit_range(low, high)


@inner
def _gather_short_runs(
    changes: Array, count: int, run: int, start: int, grain: int, bitmasks: Array
) -> tuple[int, int]:
    """Write a bitmask for each key from `start` on, which lies in the run of `changes[run]`.

    It stops at a long run, at a gap that is worth skipping, or where the range of rows changes.
    Return the key after the last visible one, and the range of rows.
    """
    key = end = start
    row_range = _row_range(changes[run].bitmask, grain)
    while run + 1 < count:
        bitmask = changes[run].bitmask
        keys = changes[run + 1].key - key
        if keys >= (_LONG_RUN if bitmask else _SHORT_RUN):
            break
        if bitmask:
            rows_differ = _row_range(bitmask, grain) != row_range
            if rows_differ and end > start and end - start + keys > _SHORT_RUN:
                break
            row_range = _row_range(bitmask | row_range, grain)
            end = key + keys
        for offset in range(key - start, key - start + keys):
            bitmasks[offset] = bitmask
        key += keys
        run += 1
    return end, row_range


@inner
def _cut_into_stretches(
    changes: Array,
    count: int,
    tile_rows: int,
    grain: int,
    stretches: Array,
    bitmasks: Array,
    used: Array,
) -> int:
    """Append one tile's stretches and bitmasks, and return the cells that they cover."""
    first_stretch = used[_STRETCHES]
    cells = 0
    run = 0
    key = 0
    while run + 1 < count:
        key = max(key, changes[run].key)
        end = changes[run + 1].key
        bitmask = changes[run].bitmask
        if bitmask == 0 or key >= end:
            run += 1
            continue
        unused = bitmasks[used[_BITMASKS] :]
        if end - key >= _LONG_RUN:
            if changes[run + 1].bitmask:
                end -= (end - key) % _KEY_MULTIPLE
            row_range = _row_range(bitmask, grain)
            unused[0] = bitmask
            step = 0
            written = 1
        else:
            end, row_range = _gather_short_runs(changes, count, run, key, grain, unused)
            step = 1
            written = end - key
        row = trailing_zeros(row_range)
        rows = TILE - leading_zeros(row_range) - row
        see_every_key = bitmask
        for index in range(written):
            see_every_key &= unused[index]
        is_full = see_every_key == row_range & bit_range(0, tile_rows)

        last = stretches[max(used[_STRETCHES] - 1, 0)]
        adjoins = used[_STRETCHES] > first_stretch and last.key + last.keys == key
        if adjoins and step and last.step and last.row == row and last.rows == rows:
            last.keys += end - key
            used[_BITMASKS] += written
        else:
            new = stretches[used[_STRETCHES]]
            new.key = key
            new.keys = end - key
            new.row = row
            new.rows = rows
            new.word = FULL if is_full else used[_BITMASKS]
            new.step = 0 if is_full else step
            used[_STRETCHES] += 1
            used[_BITMASKS] += 0 if is_full else written
        cells += (end - key) * rows
        key = end
    return cells


@entry
def _fill(
    shape: Shape,
    grain: int,
    spans: SpanArrays | None,
    cells: Cells | None,
    tile: int,
    tiles: Array,
    stretches: Array,
    bitmasks: Array,
    used: Array,
) -> tuple[int, int, int]:
    """Plan the tiles from `tile` on, until all are done or one might not fit in the arrays.

    Return the tile that was reached, and the lengths that it needs of `stretches` and `bitmasks`.
    """
    _, heads, q_len, kv_len = shape
    tiles_per_head = (q_len + TILE - 1) // TILE
    changes = np.empty(0, _CHANGE_FIELDS)
    if spans is not None:
        state = np.zeros((3, _SWEEP_KEYS), np.int64)
    if cells is not None:
        line = np.empty(kv_len + 1, np.int64)
    while tile + 1 < len(tiles):
        head_number, index = divmod(tile, tiles_per_head)
        query = index * TILE
        rows = min(TILE, q_len - query)
        row = head_number * q_len + query
        most_changes = kv_len + 1
        if spans is not None:
            most_changes = min(most_changes, 2 * (spans.first[row + rows] - spans.first[row]))
        if most_changes > len(changes):
            changes = np.empty(2 * most_changes, _CHANGE_FIELDS)
        if spans is not None:
            count = _changes_of_spans(spans, row, rows, changes, state)
        if cells is not None:
            batch, head = divmod(head_number, heads)
            at = batch * cells.batch_stride + head * cells.head_stride + query * cells.row_stride
            count = _changes_of_cells(cells.flat[at:], cells.row_stride, rows, changes, line)
        # A run gives at most two stretches, and fewer than `_LONG_RUN` bitmasks.
        most_stretches = used[_STRETCHES] + 2 * count + 1
        most_bitmasks = used[_BITMASKS] + min(kv_len, _LONG_RUN * count) + 1
        if most_stretches > len(stretches) or most_bitmasks > len(bitmasks):
            return tile, most_stretches, most_bitmasks
        covered = _cut_into_stretches(changes, count, rows, grain, stretches, bitmasks, used)
        tiles[tile + 1].stretch = used[_STRETCHES]
        tiles[tile + 1].work = tiles[tile].work + TILE_WORK + covered
        tile += 1
    return tile, 0, 0


def _grown(array: Array, length: int) -> Array:
    """`array` if it has this length, and otherwise a copy with twice that."""
    if length <= len(array):
        return array
    grown = np.empty(2 * length, array.dtype)
    grown[: len(array)] = array
    return grown


def build(
    shape: Shape, grain: int, spans: SpanArrays | None = None, cells: Cells | None = None
) -> tuple[Array, Array, Array]:
    """The tiles, stretches and bitmasks of a mask, which is given as either `spans` or `cells`."""
    batch, heads, q_len, _ = shape
    count = batch * heads * ((q_len + TILE - 1) // TILE)
    tiles = np.zeros(count + 1, TILE_FIELDS)
    # These are enough for the usual masks. Compiled code may not return arrays, so it stops when
    # they are not, and goes on once they have grown.
    stretches = np.empty(8 * (count + TILE), STRETCH_FIELDS)
    bitmasks = np.empty(TILE * (2 * count + _LONG_RUN), np.int64)
    used = np.zeros(2, np.int64)
    tile = 0
    while True:
        tile, most_stretches, most_bitmasks = _fill(
            shape, grain, spans, cells, tile, tiles, stretches, bitmasks, used
        )
        if tile == count:
            return tiles, stretches[: used[_STRETCHES]], bitmasks[: used[_BITMASKS]]
        stretches = _grown(stretches, most_stretches)
        bitmasks = _grown(bitmasks, most_bitmasks)
