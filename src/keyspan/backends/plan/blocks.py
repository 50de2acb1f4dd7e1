"""A plan on a grid of square blocks, which suits batched products and GPUs.

A *column* is 64 keys from a multiple of 64, and a *block* is a column of one tile. A *run* is
adjacent blocks of a tile. Key `j` of a run, counted from its start, has `words[word + j * step]`.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from keyspan.backends.jit import entry, inner
from keyspan.backends.plan import Plan, plan_of
from keyspan.backends.plan.layout import FULL, TILE
from keyspan.mask.spans import Array, Spans

T = TypeVar("T")

ALL, NONE = 0, 1  # the places in `words` of the word with every bit, and of the one with none
RUN_FIELDS = np.dtype([(name, np.int64) for name in ("tile", "column", "count", "word", "step")])


class Blocks:
    """The runs that hold a mask's visible cells, in rising order of tile and column.

    A run's `word` is `ALL` just where nothing in it is hidden, and then it ends within the keys.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.shape, self.tiles_per_head = plan, plan.shape, plan.tiles_per_head
        self.tiles, self.columns = len(plan.tiles) - 1, -(-plan.shape[3] // TILE)
        stretches, source = plan.stretches, plan.words
        runs = np.empty(3 * len(stretches) + len(source) // TILE + 1, RUN_FIELDS)
        words = np.empty(len(source) + (2 * TILE + 1) * len(stretches) + TILE + 2, np.int64)
        used = _align(plan.tiles, stretches, source, plan.shape[2], runs, words)
        self.runs, self.words = runs[: used[0]].copy(), words[: used[1]].copy()
        self._derived: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, derive: Callable[[], T]) -> T:
        """`derive()`, computed once for these blocks."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]


def blocks_of(mask: Spans | Tensor) -> Blocks:
    """Spans keep their blocks. A bool tensor, which may change, is read on every call."""
    if isinstance(mask, Spans):
        return mask.cached(Blocks, lambda: Blocks(plan_of(mask, TILE)))
    return Blocks(plan_of(mask, TILE))


@inner
def _append(runs: Array, used: Array, tile: int, column: int, count: int, written: int) -> None:
    """Add a run with the last `written` words: none if all is visible, one, or one a key."""
    word, step = used[1] if written else ALL, np.int64(written > 1)
    last, new = runs[max(used[0] - 1, 0)], runs[used[0]]
    adjoins = used[0] > 0 and last.tile == tile and last.column + last.count == column
    if adjoins and ((step and last.step) or word == last.word == ALL):
        last.count += count
    else:
        new.tile, new.column, new.count, new.word, new.step = tile, column, count, word, step
        used[0] += 1
    used[1] += written


@inner
def _close(runs: Array, words: Array, used: Array, tile: int, column: int, real: int) -> None:
    """Add the block whose words have just been written."""
    every, some = real, 0
    for j in range(used[1], used[1] + TILE):
        every, some = every & words[j], some | words[j]
    if some:
        _append(runs, used, tile, column, np.int64(1), 0 if every == real else TILE)


@entry
def _align(
    tiles: Array, stretches: Array, source: Array, q_len: int, runs: Array, words: Array
) -> tuple[int, int]:
    """Write the runs and words of a plan whose grain is the whole tile. Return how many."""
    used, per_head = np.array([0, 2]), (q_len + TILE - 1) // TILE
    words[ALL], words[NONE] = -1, 0
    for tile in range(len(tiles) - 1):
        real = ~(-2 << (min(TILE, q_len - tile % per_head * TILE) - 1))
        opened = -1  # the column whose words are being written
        for stretch in stretches[tiles[tile].stretch : tiles[tile + 1].stretch]:
            key, end = stretch.key, stretch.key + stretch.keys
            while key < end:
                if opened >= 0 and opened != key // TILE:
                    _close(runs, words, used, tile, opened, real)
                    opened = -1
                if stretch.step == 0 and key % TILE == 0 and end - key >= TILE:
                    word = real if stretch.word == FULL else source[stretch.word]
                    count, words[used[1]] = (end - key) // TILE, word
                    _append(runs, used, tile, key // TILE, count, np.int64(word != real))
                    key += count * TILE
                    continue
                if opened < 0:
                    opened = key // TILE
                    words[used[1] : used[1] + TILE] = 0
                stop = min(end, (opened + 1) * TILE)
                for j in range(key, stop):
                    at = stretch.word + (j - stretch.key) * stretch.step
                    words[used[1] + j % TILE] = real if stretch.word == FULL else source[at]
                key = stop
        if opened >= 0:
            _close(runs, words, used, tile, opened, real)
    return used[0], used[1]
