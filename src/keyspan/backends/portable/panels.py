"""Dealing a mask's tiles into a few large steps, for back ends that pay dearly for each call.

A *slab* is adjacent tiles, of one sequence or of adjacent ones, and one range of keys. It is read
in place. Tiles that are too small or too scattered for that are *stacked* with others of their
size, and gathered.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keyspan.backends.plan.blocks import ALL, NONE, Blocks
from keyspan.backends.plan.layout import TILE
from keyspan.mask.spans import Array

_HEIGHTS = (8, 4, 2, 1)  # of a slab, in tiles
_SLACK = 1.15  # a slab may hold this many times the cells of its tiles' own blocks
_GATHER_COST = 2.0  # or this many, where the alternative is to gather them
_WIDTH_BITS = 3  # stacked tiles are padded to widths with this many significant bits


class Budget(NamedTuple):
    """How many scores one step should compute."""

    least: int
    most: int


class Panel(NamedTuple):
    """What one step computes, in each of the heads that share it."""

    tiles: Array  # (sequences or stacked, adjacent)
    rows: int
    keys: range | int  # a slab's keys, or how many columns each stacked tile has


class Zone(NamedTuple):
    """A range of a panel's keys that has hidden cells."""

    keys: slice  # counted from the panel's first
    words: Array  # for each of the panel's tiles, and each key


class _Tiles(NamedTuple):
    """Arrays with a line for each head of the mask, and an entry for each of its tiles."""

    numbers: Array
    rows: Array
    widths: Array  # in columns
    starts: Array  # the first key
    ends: Array


def panels_of(blocks: Blocks, lanes: int, group: int, budget: Budget) -> list[Panel]:
    """Panels with every visible cell once. Each serves `lanes` key heads of `group` query heads."""
    return blocks.cached((lanes, group, budget), lambda: list(_deal(blocks, lanes, group, budget)))


def _deal(blocks: Blocks, lanes: int, group: int, budget: Budget) -> Iterator[Panel]:
    tiles = _measure(blocks)
    taken = np.zeros(tiles.numbers.shape, bool)
    for height in _HEIGHTS:
        yield from _slabs(tiles, taken, 1, height, _SLACK, (lanes, group), budget)
    if blocks.shape[0] > 1 and blocks.shape[1] == 1:
        depth = max(2, budget.most // (lanes * group * TILE * int(tiles.ends.max(initial=1))))
        yield from _slabs(tiles, taken, depth, 1, _GATHER_COST, (lanes, group), budget)
    left = ~taken & (tiles.widths > 0)
    yield from _stacks(_Tiles(*(field[left] for field in tiles)), lanes * group, budget)


def _slabs(
    tiles: _Tiles, taken: Array, depth: int, height: int, slack: float,
    heads: tuple[int, int], budget: Budget,
) -> Iterator[Panel]:  # fmt: skip
    """Take the pieces of `depth` sequences by `height` tiles that make good slabs."""
    down, across = np.arange(0, len(taken), depth), np.arange(0, taken.shape[1], height)

    def over(operation: np.ufunc, field: Array) -> Array:
        return operation.reduceat(operation.reduceat(field, down, 0), across, 1)

    low, high = over(np.minimum, tiles.starts), over(np.maximum, tiles.ends)
    own = tiles.rows * np.minimum(tiles.widths * TILE, tiles.ends - tiles.starts).clip(0)
    (lanes, group), cells = heads, over(np.add, tiles.rows) * (high - low)
    good = ~over(np.logical_or, taken) & (low < high) & (cells <= slack * over(np.add, own))
    good &= (cells * group <= budget.most) | (height == 1)
    good &= (cells * group * lanes >= budget.least) | (good.size == 1)
    for i, j in zip(*good.nonzero(), strict=True):
        piece = np.s_[down[i] : down[i] + depth, across[j] : across[j] + height]
        taken[piece] = True
        rows = int(tiles.rows[piece][0].sum())
        yield Panel(tiles.numbers[piece], rows, range(low[i, j], high[i, j]))


def _measure(blocks: Blocks) -> _Tiles:
    numbers, runs = np.arange(blocks.tiles), blocks.runs
    rows = np.minimum(TILE, blocks.shape[2] - numbers % blocks.tiles_per_head * TILE)
    widths = np.bincount(runs["tile"], runs["count"], blocks.tiles).astype(np.int64)
    fields = numbers, rows, widths, *_extents(blocks)
    return _Tiles(*(field.reshape(-1, blocks.tiles_per_head) for field in fields))


def _extents(blocks: Blocks) -> tuple[Array, Array]:
    """Each tile's first key and the end of its last; an empty tile's make no range wider."""
    first, stretches = blocks.plan.tiles["stretch"], blocks.plan.stretches
    starts, ends = np.full(blocks.tiles, blocks.shape[3]), np.zeros(blocks.tiles, np.int64)
    live = first[:-1] < first[1:]
    last = stretches[first[1:][live] - 1]
    starts[live], ends[live] = stretches["key"][first[:-1][live]], last["key"] + last["keys"]
    return starts, ends


def _stacks(tiles: _Tiles, heads: int, budget: Budget) -> Iterator[Panel]:
    numbers, rows, widths = tiles[:3]
    grain = 1 << np.maximum(np.frexp(widths)[1] - _WIDTH_BITS, 0)
    kinds = -(-widths // grain) * grain * (TILE + 1) + rows
    for kind in np.unique(kinds):
        alike = np.flatnonzero(kinds == kind)
        width = int(widths[alike].max())
        size = max(1, budget.most // (heads * width * TILE * TILE))  # the keys are copied too
        for at in range(0, len(alike), size):
            yield Panel(numbers[alike[at : at + size], None], int(rows[alike[0]]), width)


def columns_of(blocks: Blocks, panel: Panel) -> Array:
    """The `(stacked, width)` columns of a panel. A narrower tile is padded with -1."""
    if isinstance(panel.keys, range):
        return np.arange(panel.keys.start // TILE, -(-panel.keys.stop // TILE))[None]
    runs = blocks.runs
    before = blocks.cached("before", lambda: np.append(0, runs["count"].cumsum()))
    low, high = [before[runs["tile"].searchsorted(panel.tiles, side)] for side in ("left", "right")]
    wanted = np.minimum(low + np.arange(panel.keys), high)
    run = np.minimum(before.searchsorted(wanted, "right"), len(runs)) - 1
    return np.where(wanted < high, runs["column"][run] + wanted - before[run], -1)


def zones_of(blocks: Blocks, panel: Panel, columns: Array, keys: range) -> Iterator[Zone]:
    """At most two zones with all the hidden cells among `keys`, counted along `columns`."""
    word, step = _words_at(blocks, panel.tiles[..., None], columns[:, None])
    partial = np.flatnonzero((word != ALL).any((0, 1)))
    gaps = np.diff(partial)
    parts = np.split(partial, [gaps.argmax() + 1]) if gaps.max(initial=0) > 1 else [partial]
    for part in filter(len, parts):
        low, high = part[0], part[-1] + 1
        at = word[..., low:high, None] + step[..., low:high, None] * np.arange(TILE)
        start, stop = max(low * TILE, keys.start), min(high * TILE, keys.stop)
        words = blocks.words[
            at.reshape(*at.shape[:2], -1)[..., start - low * TILE : stop - low * TILE]
        ]
        if (~words << max(TILE - panel.rows, 0)).any():
            yield Zone(slice(start - keys.start, stop - keys.start), words)


def _words_at(blocks: Blocks, tiles: Array, columns: Array) -> tuple[Array, Array]:
    """The `word` and `step` of single blocks."""
    line = blocks.cached(
        "line", lambda: blocks.runs["tile"] * blocks.columns + blocks.runs["column"]
    )
    run = blocks.runs[line.searchsorted(tiles * blocks.columns + columns, "right") - 1]
    into = columns - run["column"]
    inside = (run["tile"] == tiles) & (into >= 0) & (into < run["count"])
    return np.where(inside, run["word"] + into * TILE * run["step"], NONE), run["step"] * inside
