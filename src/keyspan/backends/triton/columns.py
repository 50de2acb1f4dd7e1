"""A mask's blocks seen from the keys: for each column, the tiles that have a block in it.

Listing them column by column would take memory for every block. So columns are the leaves of a
tree, a run is listed at the few nodes that cover it, and a column's tiles are those listed on its
way to the root. Nodes are numbered level by level from the leaves, in each head of the mask.
"""

from typing import NamedTuple

import numpy as np

from keyspan.backends.jit import entry, inner
from keyspan.backends.plan.blocks import ALL, Blocks
from keyspan.backends.plan.layout import TILE
from keyspan.mask.spans import Array

FANOUT = 16


class Tree(NamedTuple):
    """Node `n` lists `entries[first[2 * n] : first[2 * n + 2]]`.

    Those before `first[2 * n + 1]` are whole tiles with nothing hidden.
    """

    levels: int
    nodes: int  # in each head
    first: Array
    entries: Array  # a tile's first row, `word` and `step`: key `j` has `words[word + j * step]`


def tree_of(blocks: Blocks) -> Tree:
    widths = [blocks.columns]
    while widths[-1] > 1:
        widths.append(-(-widths[-1] // FANOUT))
    batch, heads, q_len, _ = blocks.shape
    first = np.zeros(2 * batch * heads * sum(widths) + 2, np.int64)
    _sweep(blocks.runs, np.array(widths), q_len, first[2:], None)
    first = first.cumsum()
    entries = np.empty((first[-1], 3), np.int64)
    _sweep(blocks.runs, np.array(widths), q_len, first[1:], entries)
    return Tree(len(widths), sum(widths), first[:-1], entries)


@inner
def _cover(low: int, high: int, widths: Array, nodes: Array) -> int:
    """Write the fewest nodes that have just the columns `low:high` below them. Return how many."""
    count = origin = 0
    for width in widths:
        while low < high and (low % FANOUT or width == 1):
            nodes[count], low, count = origin + low, low + 1, count + 1
        while low < high and high % FANOUT and high < width:
            nodes[count], high, count = origin + high - 1, high - 1, count + 1
        if low == high:
            break
        low, high, origin = low // FANOUT, (high + FANOUT - 1) // FANOUT, origin + width
    return count


@entry
def _sweep(runs: Array, widths: Array, q_len: int, first: Array, entries: Array | None) -> None:
    """Half of a counting sort of the runs by node: count them, or place them in `entries`."""
    per_head, size = (q_len + TILE - 1) // TILE, widths.sum()
    nodes = np.empty(2 * FANOUT * len(widths), np.int64)
    for run in runs:
        head, row = run.tile // per_head, run.tile % per_head * TILE
        partial = run.word != ALL or row + TILE > q_len
        for i in range(_cover(run.column, run.column + run.count, widths, nodes)):
            slot = 2 * (head * size + nodes[i]) + partial
            if entries is not None:
                new = entries[first[slot]]
                new[0], new[1], new[2] = row, run.word - run.column * TILE * run.step, run.step
            first[slot] += 1
