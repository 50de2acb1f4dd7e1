"""A block plan seen from the keys: for each column, the tiles that have a block in it.

A list for each column would take memory for every visible block. So the columns are the leaves of
a segment tree. A run is listed at the few nodes that cover its columns, and a column's tiles are
those listed on its path to the root. Each head of the mask has a tree, whose nodes are numbered
level by level from the leaves.
"""

import math
from typing import NamedTuple

import numpy as np

from keyspan.backends.jit import entry, inner
from keyspan.backends.plan.layout import TILE
from keyspan.backends.triton.block_plan import ALL_ROWS, BlockPlan
from keyspan.mask.spans import Array

FANOUT = 16

ENTRY_FIELDS = np.dtype(
    [
        ("first_row", np.int64),
        ("bitmask", np.int64),  # key `j` of the sequence has `bitmasks[bitmask + j * step]`
        ("step", np.int64),
    ]
)


class ColumnTree(NamedTuple):
    """Node `n` has two lists of entries, which start at `starts[2 * n]` and `starts[2 * n + 1]`.

    The first holds tiles of 64 rows with nothing hidden, and the second holds all other tiles.
    Each list ends where the next one starts.
    """

    levels: int
    nodes_per_head: int
    starts: Array
    entries: Array


def column_tree_of(plan: BlockPlan) -> ColumnTree:
    """Sort the runs by node, with a counting sort."""
    batch, heads, q_len, _ = plan.shape
    level_widths = [plan.columns]
    while level_widths[-1] > 1:
        level_widths.append(math.ceil(level_widths[-1] / FANOUT))
    widths = np.array(level_widths)
    nodes_per_head = sum(level_widths)

    lengths = np.zeros(2 * batch * heads * nodes_per_head, np.int64)
    _distribute(plan.runs, widths, q_len, lengths, None)
    starts = np.concatenate([[0], lengths.cumsum()])
    entries = np.empty(starts[-1], ENTRY_FIELDS)
    _distribute(plan.runs, widths, q_len, starts.copy(), entries)
    return ColumnTree(len(widths), nodes_per_head, starts, entries)


@inner
def _covering_nodes(low: int, high: int, widths: Array, nodes: Array) -> int:
    """Write the fewest nodes that have just the columns `low:high` below them. Return how many."""
    count = 0
    level_start = 0
    for width in widths:
        # Take the nodes at either end whose parent would reach outside the range.
        while low < high and (low % FANOUT or width == 1):
            nodes[count] = level_start + low
            count += 1
            low += 1
        while low < high and high % FANOUT and high < width:
            high -= 1
            nodes[count] = level_start + high
            count += 1
        if low == high:
            break
        low //= FANOUT
        high = (high + FANOUT - 1) // FANOUT
        level_start += width
    return count


@entry
def _distribute(
    runs: Array, widths: Array, q_len: int, cursors: Array, entries: Array | None
) -> None:
    """Advance the cursor of each list that a run belongs in. With `entries`, write it there too."""
    tiles_per_head = (q_len + TILE - 1) // TILE
    nodes_per_head = widths.sum()
    nodes = np.empty(2 * FANOUT * len(widths), np.int64)
    for run in runs:
        head = run.tile // tiles_per_head
        row = run.tile % tiles_per_head * TILE
        masked = run.bitmask != ALL_ROWS or row + TILE > q_len
        for i in range(_covering_nodes(run.column, run.column + run.columns, widths, nodes)):
            which = 2 * (head * nodes_per_head + nodes[i]) + masked
            if entries is not None:
                new = entries[cursors[which]]
                new.first_row = row
                new.bitmask = run.bitmask - run.column * TILE * run.step
                new.step = run.step
            cursors[which] += 1
