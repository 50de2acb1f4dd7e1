"""A plan on a grid of square blocks, which is the form that the Triton kernels read.

A *column* is 64 keys from a multiple of 64, and a block is one column of one tile. A *run* is
adjacent blocks of a tile that each have something visible. Bit `r` of a key's *row bitmask* says
whether row `r` of the tile sees that key. A run is one of three kinds:

    full        `bitmask` is ALL_ROWS and `step` is 0. Nothing is hidden, and no key is past the end
    some rows   `step` is 0, and all its keys have `bitmasks[bitmask]`
    mixed       `step` is 1, and its key number `j` has `bitmasks[bitmask + j]`

The bitmask of a key past the end is 0.
"""

import math
from typing import Any

import numpy as np

from keyspan.backends.jit import entry, inner
from keyspan.backends.plan import Plan, plan_of
from keyspan.backends.plan.layout import FULL, SEAM, TILE, bit_range, stretch_index
from keyspan.mask.spans import Array, Spans

ALL_ROWS = 0  # the index in `bitmasks` of the one with every bit set

RUN_FIELDS = np.dtype(
    [
        ("tile", np.int64),  # tiles are numbered through the mask's batch, heads and queries
        ("column", np.int64),
        ("columns", np.int64),
        ("bitmask", np.int64),
        ("step", np.int64),
    ]
)
_USED_FIELDS = np.dtype([("runs", np.int64), ("bitmasks", np.int64)])


class BlockPlan:
    """The runs that hold a mask's visible cells, in rising order of tile and column."""

    def __init__(self, plan: Plan) -> None:
        """Align the stretches of `plan`, each of which must hold all the rows of its tile."""
        self.shape = plan.shape
        batch, heads, q_len, kv_len = plan.shape
        self.tiles = batch * heads * math.ceil(q_len / TILE)
        self.columns = math.ceil(kv_len / TILE)
        # A stretch makes at most a ragged block at each end, and one run between them.
        stretches = int(plan.tiles["stretches"].sum())
        planned_bitmasks = len(plan.bitmasks) + SEAM * int(plan.tiles["borrowed"].sum())
        runs = np.empty(3 * stretches + planned_bitmasks // TILE + 1, RUN_FIELDS)
        bitmasks = np.empty(planned_bitmasks + (2 * TILE + 1) * stretches + TILE + 1, np.int64)
        run_count, bitmask_count = _align(
            plan.tiles, plan.stretches, plan.bitmasks, q_len, runs, bitmasks
        )
        self.runs = runs[:run_count].copy()
        self.bitmasks = bitmasks[:bitmask_count].copy()


def block_plan_of(mask: Spans) -> BlockPlan:
    """Return the block plan of `mask`, which is made once and kept with it."""
    return mask.cached(BlockPlan, lambda: BlockPlan(plan_of(mask, TILE)))


@inner
def _append_run(
    runs: Array, used: Any, tile: int, column: int, columns: int, new_bitmasks: int
) -> None:
    """Add a run, or lengthen the last one if it is adjacent and both are full or both mixed.

    The run takes the `new_bitmasks` that stand after those in use: none, one, or one for each key.
    """
    bitmask = used.bitmasks if new_bitmasks else ALL_ROWS
    step = 1 if new_bitmasks > 1 else 0
    used.bitmasks += new_bitmasks
    if used.runs > 0:
        last = runs[used.runs - 1]
        adjacent = last.tile == tile and last.column + last.columns == column
        both_full = bitmask == ALL_ROWS and last.bitmask == ALL_ROWS
        both_mixed = step == 1 and last.step == 1
        if adjacent and (both_full or both_mixed):
            last.columns += columns
            return
    run = runs[used.runs]
    run.tile = tile
    run.column = column
    run.columns = columns
    run.bitmask = bitmask
    run.step = step
    used.runs += 1


@inner
def _close_block(
    runs: Array, bitmasks: Array, used: Any, tile: int, column: int, tile_rows: int
) -> None:
    """Add the block whose bitmasks stand after those in use, unless it is empty."""
    see_all, see_some = tile_rows, 0
    for j in range(used.bitmasks, used.bitmasks + TILE):
        see_all &= bitmasks[j]
        see_some |= bitmasks[j]
    if see_some:
        new_bitmasks = 0 if see_all == tile_rows else TILE
        _append_run(runs, used, tile, column, np.int64(1), new_bitmasks)


@inner
def _bitmask_of(stretch: Any, stretch_bitmasks: Array, key: int, tile_rows: int) -> int:
    """Return the row bitmask of one of a stretch's keys."""
    if stretch.bitmask == FULL:
        return tile_rows
    return stretch_bitmasks[stretch.bitmask + (key - stretch.key) * stretch.step]


@entry
def _align(
    tiles: Array,
    stretches: Array,
    stretch_bitmasks: Array,
    q_len: int,
    runs: Array,
    bitmasks: Array,
) -> tuple[int, int]:
    """Cut a plan's stretches at the columns, into `runs` and `bitmasks`. Return their lengths."""
    used = np.zeros(1, _USED_FIELDS)[0]
    bitmasks[ALL_ROWS] = -1
    used.bitmasks = 1
    tiles_per_head = (q_len + TILE - 1) // TILE
    for tile in range(len(tiles) - 1):
        height = min(TILE, q_len - tile % tiles_per_head * TILE)
        tile_rows = bit_range(0, height)
        open_column = -1  # the column whose bitmasks are being written, if any
        for number in range(tiles[tile].stretches):
            stretch = stretches[stretch_index(tiles[tile], number)]
            key = stretch.key
            end = stretch.key + stretch.keys
            while key < end:
                column = key // TILE
                if open_column >= 0 and open_column != column:
                    _close_block(runs, bitmasks, used, tile, open_column, tile_rows)
                    open_column = -1

                # Whole columns whose keys share a bitmask become one run, however many they are.
                if stretch.step == 0 and key % TILE == 0 and end - key >= TILE:
                    bitmask = _bitmask_of(stretch, stretch_bitmasks, key, tile_rows)
                    bitmasks[used.bitmasks] = bitmask
                    columns = (end - key) // TILE
                    _append_run(runs, used, tile, column, columns, np.int64(bitmask != tile_rows))
                    key += columns * TILE
                    continue

                # Any other column is filled in key by key, perhaps from several stretches.
                if open_column < 0:
                    open_column = column
                    bitmasks[used.bitmasks : used.bitmasks + TILE] = 0
                stop = min(end, (column + 1) * TILE)
                for j in range(key, stop):
                    bitmask = _bitmask_of(stretch, stretch_bitmasks, j, tile_rows)
                    bitmasks[used.bitmasks + j % TILE] = bitmask
                key = stop
        if open_column >= 0:
            _close_block(runs, bitmasks, used, tile, open_column, tile_rows)
    return used.runs, used.bitmasks
