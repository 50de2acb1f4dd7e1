"""Dealing a mask's tiles into a few large steps, for back ends that pay dearly for each call.

A *slab* is adjacent tiles and one range of keys, which can be read in place. Tiles that are too
small or too scattered for that are *stacked* with others of their size, and gathered.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keyspan.plan.blocks import ALL, NONE, Blocks
from keyspan.plan.layout import TILE
from keyspan.spans import Array

_HEIGHTS = (8, 4, 2, 1)  # of a slab, in tiles
_SLACK = 1.15  # a slab may hold this many times the cells of its tiles' own blocks
_WIDTH_BITS = 3  # stacked tiles are padded to widths with this many significant bits


class Budget(NamedTuple):
    """How many scores one step should compute."""

    least: int
    most: int


class Panel(NamedTuple):
    """What one step computes, in each of the heads that share it."""

    tiles: Array  # (stacked, adjacent)
    rows: int
    keys: range | int  # a slab's keys, or how many columns each stacked tile has


class Zone(NamedTuple):
    """A range of a panel's keys that has hidden cells."""

    keys: slice  # counted from the panel's first
    words: Array  # (stacked, adjacent, keys)


def panels_of(blocks: Blocks, lanes: int, group: int, budget: Budget) -> list[Panel]:
    """Panels with every visible cell once. Each serves `lanes` key heads of `group` query heads."""
    return blocks.cached((lanes, group, budget), lambda: list(_deal(blocks, lanes, group, budget)))


def _deal(blocks: Blocks, lanes: int, group: int, budget: Budget) -> Iterator[Panel]:
    tiles = np.arange(blocks.tiles)
    places = tiles % blocks.tiles_per_head
    rows = np.minimum(TILE, blocks.shape[2] - places * TILE)
    widths = np.bincount(blocks.runs["tile"], blocks.runs["count"], len(tiles)).astype(np.int64)
    starts, ends = _extents(blocks)
    own, waiting = rows * np.minimum(widths * TILE, ends - starts), widths > 0
    for height in _HEIGHTS:
        cuts = np.flatnonzero(places % height == 0)
        counts, tall = np.diff(cuts, append=len(tiles)), np.add.reduceat(rows, cuts)
        low, high = np.minimum.reduceat(starts, cuts), np.maximum.reduceat(ends, cuts)
        cells = tall * (high - low)
        good = np.logical_and.reduceat(waiting, cuts) & (
            cells <= _SLACK * np.add.reduceat(own, cuts)
        )
        good &= (cells * group <= budget.most) | (height == 1)
        good &= (cells * group * lanes >= budget.least) | (len(cuts) == 1)
        for i in np.flatnonzero(good):
            adjacent = tiles[None, cuts[i] : cuts[i] + counts[i]]
            yield Panel(adjacent, int(tall[i]), range(low[i], high[i]))
        waiting &= ~good.repeat(counts)
    yield from _stacks(tiles[waiting], rows[waiting], widths[waiting], lanes * group, budget)


def _extents(blocks: Blocks) -> tuple[Array, Array]:
    """Each tile's first key and the end of its last; an empty tile's make no range wider."""
    first, stretches = blocks.plan.tiles["stretch"], blocks.plan.stretches
    starts, ends = np.full(blocks.tiles, blocks.shape[3]), np.zeros(blocks.tiles, np.int64)
    live = first[:-1] < first[1:]
    last = stretches[first[1:][live] - 1]
    starts[live], ends[live] = stretches["key"][first[:-1][live]], last["key"] + last["keys"]
    return starts, ends


def _stacks(
    tiles: Array, rows: Array, widths: Array, heads: int, budget: Budget
) -> Iterator[Panel]:
    grain = 1 << np.maximum(np.frexp(widths)[1] - _WIDTH_BITS, 0)
    kinds = -(-widths // grain) * grain * (TILE + 1) + rows
    for kind in np.unique(kinds):
        alike = np.flatnonzero(kinds == kind)
        width = int(widths[alike].max())
        size = max(1, budget.most // (heads * width * TILE * TILE))  # the keys are copied too
        for at in range(0, len(alike), size):
            yield Panel(tiles[alike[at : at + size], None], int(rows[alike[0]]), width)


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
