"""Building a plan, in Numba.

    for each tile:
        changes = the keys at which its row bitmask changes, each with the new bitmask
        for each run of keys between two changes, unless no row sees it:
            if it is long: make it a stretch whose keys share one bitmask
            else: gather the short runs that follow into a stretch with a bitmask for each key

Where tile after tile has the same shared rows, those rows are cut into stretches once more, before
any clipping. That list is the *lender*. Each later tile gives up the longest range of its stretches
that the lender has too, and borrows those. A tile that is the same as the last one in every row is
not even read: it borrows all of that one's stretches.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from keyspan.backends.jit import entry, inner
from keyspan.backends.plan.changes import (
    CHANGE_FIELDS,
    BoolCells,
    SharedRows,
    SpanArrays,
    changes_of_both,
    changes_of_bounds,
    changes_of_cells,
    changes_of_shared_rows,
    changes_of_spans,
    first_above,
    new_sweep,
    point_at_shared_rows,
)
from keyspan.backends.plan.layout import (
    FULL,
    SEAM,
    STRETCH_FIELDS,
    TILE,
    TILE_FIELDS,
    TILE_WORK,
    Plan,
    PlanAddresses,
    bit_range,
)
from keyspan.mask.spans import Array, Shape

_LONG_RUN = 64  # this many keys with one bitmask share it, so a plan does not grow with the keys
_SHORT_RUN = 8  # fewer keys than this cost less in their neighbours' stretch than in their own
_KEY_MULTIPLE = 16  # a long run leaves what it has over a multiple of this to the next stretch

# How far the build has come.
_PROGRESS_FIELDS = np.dtype(
    [
        ("tile", np.int64),  # the next to plan
        ("stretches", np.int64),  # how many have been written
        ("bitmasks", np.int64),
        ("lender", np.int64),  # the index of its first stretch
        ("lender_end", np.int64),  # equal to that if there is no lender
        ("repeated_changes", np.int64),  # of the last tiles that had the same shared rows
        # Where the arrays are. Python takes a microsecond to ask each.
        ("tiles_address", np.int64),
        ("stretches_address", np.int64),
        ("bitmasks_address", np.int64),
    ]
)
BuildProgress = Any  # a record of those fields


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

    It stops at a long run, a gap that is worth skipping, a change in the range of rows, or a seam.
    Return the key after the last visible one, and the range of rows.
    """
    key = end = start
    row_range = _row_range(changes[run].bitmask, grain)
    seam = (start // SEAM + 1) * SEAM
    while run + 1 < count and key < seam:
        bitmask = changes[run].bitmask
        keys = changes[run + 1].key - key
        if keys >= (_LONG_RUN if bitmask else _SHORT_RUN):
            break
        keys = min(keys, seam - key)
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
    progress: BuildProgress,
) -> int:
    """Append one tile's stretches and bitmasks, and return the cells that they cover."""
    first_stretch = progress.stretches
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
        unused = bitmasks[progress.bitmasks :]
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

        last = stretches[max(progress.stretches - 1, 0)]
        adjoins = progress.stretches > first_stretch and last.key + last.keys == key
        is_alike = step != 0 and last.step != 0 and last.row == row and last.rows == rows
        if adjoins and is_alike and key % SEAM != 0:
            last.keys += end - key
            progress.bitmasks += written
        else:
            new = stretches[progress.stretches]
            new.key = key
            new.keys = end - key
            new.row = row
            new.rows = rows
            new.bitmask = FULL if is_full else progress.bitmasks
            new.step = 0 if is_full else step
            progress.stretches += 1
            progress.bitmasks += 0 if is_full else written
        cells += (end - key) * rows
        key = end
    return cells


@inner
def _bitmask_count(stretch: Any) -> int:
    if stretch.bitmask == FULL:
        return 0
    return stretch.keys if stretch.step else 1


@inner
def _are_equal(a: Any, b: Any, bitmasks: Array) -> bool:
    """Whether two stretches say the same."""
    if (a.key, a.keys, a.row, a.rows, a.step) != (b.key, b.keys, b.row, b.rows, b.step):
        return False
    count = _bitmask_count(a)
    differences = count ^ _bitmask_count(b)
    if not differences:
        for offset in range(count):
            differences |= bitmasks[a.bitmask + offset] ^ bitmasks[b.bitmask + offset]
    return differences == 0


@inner
def _borrow(tile: Any, stretches: Array, bitmasks: Array, progress: BuildProgress) -> None:
    """Let the tile that has just been cut borrow what it can, and free what it owned of that."""
    if not tile.stretches:
        return
    first_key = stretches[tile.stretch].key
    lent = first_above(stretches["key"], progress.lender, progress.lender_end, first_key - 1)
    matched = 0  # stretches in a row that are equal to the lender's, up to `lent`
    for own in range(tile.stretch, progress.stretches):
        skipped = 0
        while lent < progress.lender_end and stretches[lent].key < stretches[own].key:
            lent += 1
            skipped += 1
        if lent == progress.lender_end or not _are_equal(stretches[own], stretches[lent], bitmasks):
            matched = 0
            continue
        matched = matched + 1 if skipped == 1 else 1
        if matched > tile.borrowed:
            tile.borrowed = matched
            tile.borrowed_stretch = lent + 1 - matched
            tile.own_before = own + 1 - matched - tile.stretch

    first_freed = tile.stretch + tile.own_before
    freed_bitmasks = 0
    for own in range(first_freed, first_freed + tile.borrowed):
        freed_bitmasks += _bitmask_count(stretches[own])
    for own in range(first_freed + tile.borrowed, progress.stretches):
        stretch = stretches[own]
        for at in range(stretch.bitmask, stretch.bitmask + _bitmask_count(stretch)):
            bitmasks[at - freed_bitmasks] = bitmasks[at]
        if stretch.bitmask != FULL:
            stretch.bitmask -= freed_bitmasks
        stretches[own - tile.borrowed] = stretch
    progress.stretches -= tile.borrowed
    progress.bitmasks -= freed_bitmasks


@inner
def _with_length(changes: Array, length: int) -> Array:
    return changes if length <= len(changes) else np.empty(2 * length, CHANGE_FIELDS)


@inner
def _repeats_last_tile(values: Array, row: int, rows: int) -> bool:
    """Whether the tile at `row` is whole, and has the same value in each row as the one before."""
    same = row >= TILE and rows == TILE
    for r in range(row, row + rows):
        same = same and values[r] == values[r - TILE]
    return same


@inner
def _borrow_last_tile(sharing: SharedRows, row: int, rows: int, tiles: Array, number: int) -> bool:
    """Plan tile `number` as the one before it in its head, if it can be. Return whether it was."""
    for values in sharing:
        if not _repeats_last_tile(values, row, rows):
            return False
    last, tile = tiles[number - 1], tiles[number]
    if 0 < last.borrowed < last.stretches:  # they do not lie in one range
        return False
    tile.stretches = tile.borrowed = last.stretches
    tile.borrowed_stretch = last.borrowed_stretch if last.borrowed else last.stretch
    tiles[number + 1].work = tile.work + (tile.work - last.work)
    return True


@inner
def _read_shared_tile(
    spans: SpanArrays,
    sharing: SharedRows,
    row: int,
    rows: int,
    kv_len: int,
    progress: BuildProgress,
) -> tuple[Array, int, bool]:
    """Return the changes of the tile at `row`, their number, and whether they are a new lender's.

    A lender is made once the tiles that could have borrowed from it have cost as much as it will.
    """
    if not _repeats_last_tile(sharing.source_rows, row, rows):
        progress.lender_end = progress.lender
        progress.repeated_changes = 0
    cursors, toggles = new_sweep()
    own = point_at_shared_rows(spans, sharing.source_rows[row : row + rows], cursors)
    edges = 0
    for cursor in own:
        edges += cursor.edges_end - cursor.edge
    is_lender = progress.lender == progress.lender_end and progress.repeated_changes >= edges

    lows = sharing.lows[row : row + rows]
    highs = sharing.highs[row : row + rows]
    key, key_end = (0, kv_len) if is_lender else (kv_len, 0)
    for r in range(rows):
        if lows[r] < highs[r]:
            key = min(key, lows[r])
            key_end = max(key_end, highs[r])
    unclipped = np.empty(min(edges, kv_len + 1), CHANGE_FIELDS)
    count = changes_of_shared_rows(spans, own, toggles, key, key_end, unclipped)
    if is_lender:
        return unclipped, count, True
    bounds = np.empty(2 * TILE, CHANGE_FIELDS)
    bounds_count = changes_of_bounds(lows, highs, cursors, toggles, bounds)
    changes = np.empty(count + bounds_count, CHANGE_FIELDS)
    return changes, changes_of_both(unclipped[:count], bounds[:bounds_count], changes), False


@entry
def _fill(
    shape: Shape,
    grain: int,
    spans: SpanArrays | None,
    sharing: SharedRows | None,
    cells: BoolCells | None,
    tiles: Array,
    stretches: Array,
    bitmasks: Array,
    progress_array: Array,
) -> tuple[int, int]:
    """Plan the tiles that are left, until all are done or one might not fit in the arrays.

    Return the lengths that this tile needs of `stretches` and `bitmasks`, or zeros if all are done.
    """
    _, heads, q_len, kv_len = shape
    progress = progress_array[0]
    progress.tiles_address = tiles.ctypes.data
    progress.stretches_address = stretches.ctypes.data
    progress.bitmasks_address = bitmasks.ctypes.data
    tiles_per_head = (q_len + TILE - 1) // TILE
    changes = np.empty(0, CHANGE_FIELDS)
    if spans is not None:
        cursors, toggles = new_sweep()
    if cells is not None:
        line = np.empty(kv_len + 1, np.int64)
    while progress.tile + 1 < len(tiles):
        head_number, index = divmod(progress.tile, tiles_per_head)
        query = index * TILE
        rows = min(TILE, q_len - query)
        row = head_number * q_len + query
        count = 0
        is_lender = False
        # Numba compiles only the branch for the arguments that are not None.
        if cells is not None:
            batch, head = divmod(head_number, heads)
            at = batch * cells.batch_stride + head * cells.head_stride + query * cells.row_stride
            changes = _with_length(changes, kv_len + 1)
            count = changes_of_cells(cells.flat[at:], cells.row_stride, rows, changes, line)
        if sharing is not None:
            if query > 0 and _borrow_last_tile(sharing, row, rows, tiles, progress.tile):
                progress.tile += 1
                continue
            changes, count, is_lender = _read_shared_tile(
                spans, sharing, row, rows, kv_len, progress
            )
        elif spans is not None:
            edges = 2 * (spans.first[row + rows] - spans.first[row])
            changes = _with_length(changes, min(edges, kv_len + 1))
            count = changes_of_spans(spans, row, rows, cursors, toggles, changes)

        # A run gives at most two stretches, and fewer than `_LONG_RUN` bitmasks.
        most_stretches = progress.stretches + 2 * count + 1
        most_bitmasks = progress.bitmasks + min(kv_len, _LONG_RUN * count) + 1
        if most_stretches > len(stretches) or most_bitmasks > len(bitmasks):
            return most_stretches, most_bitmasks
        first_stretch = progress.stretches
        covered = _cut_into_stretches(changes, count, rows, grain, stretches, bitmasks, progress)
        if is_lender:  # the same tile comes again
            progress.lender = first_stretch
            progress.lender_end = progress.stretches
            progress.repeated_changes = 0
            continue
        tile = tiles[progress.tile]
        tile.stretch = first_stretch
        tile.stretches = progress.stretches - first_stretch
        if sharing is not None:
            _borrow(tile, stretches, bitmasks, progress)
            progress.repeated_changes += count
        progress.tile += 1
        tiles[progress.tile].work = tile.work + TILE_WORK + covered
    return 0, 0


def _grown(array: Array, length: int) -> Array:
    """`array` if it has this length, and otherwise a copy with twice that."""
    if length <= len(array):
        return array
    grown = np.empty(2 * length, array.dtype)
    grown[: len(array)] = array
    return grown


def build(
    shape: Shape,
    grain: int,
    spans: SpanArrays | None = None,
    sharing: SharedRows | None = None,
    cells: BoolCells | None = None,
) -> Plan:
    """The plan of a mask: `spans`, perhaps with `sharing`, or `cells`."""
    batch, heads, q_len, _ = shape
    tiles_per_head = (q_len + TILE - 1) // TILE
    count = batch * heads * tiles_per_head
    tiles = np.zeros(count + 1, TILE_FIELDS)
    # These are enough for the usual masks. Compiled code may not return arrays, so it stops when
    # they are not, and goes on once they have grown.
    stretches = np.empty(8 * (count + TILE), STRETCH_FIELDS)
    bitmasks = np.empty(TILE * (2 * count + _LONG_RUN), np.int64)
    progress = np.zeros(1, _PROGRESS_FIELDS)
    while True:
        most_stretches, most_bitmasks = _fill(
            shape, grain, spans, sharing, cells, tiles, stretches, bitmasks, progress
        )
        if not most_stretches:
            break
        stretches = _grown(stretches, most_stretches)
        bitmasks = _grown(bitmasks, most_bitmasks)
    done = progress[0]
    head_stride = tiles_per_head * TILE_FIELDS.itemsize
    addresses = PlanAddresses(
        tiles=done["tiles_address"],
        stretches=done["stretches_address"],
        bitmasks=done["bitmasks_address"],
        tiles_per_head=tiles_per_head,
        tiles_batch_stride=heads * head_stride if batch > 1 else 0,
        tiles_head_stride=head_stride if heads > 1 else 0,
    )
    return Plan(
        shape, tiles, stretches[: done["stretches"]], bitmasks[: done["bitmasks"]], addresses
    )
