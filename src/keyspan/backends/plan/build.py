"""Cutting a mask into stretches, in Numba.

Along the keys, a tile's word changes only where a span starts or ends. Spans and bool tensors
both become that list of *changes* first, so a plan depends on the visible cells alone.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from keyspan.backends.jit import entry, inner
from keyspan.backends.plan.layout import FULL, STRETCH_FIELDS, TILE, TILE_FIELDS, TILE_WORK
from keyspan.mask.spans import Array, Shape

_LONG = 64  # this many keys with one word share it, so a plan does not grow with the keys
_SHORT = 8  # fewer keys than this cost less in their neighbours' stretch than in their own
_ROUND = 16  # a long stretch leaves its odd keys to the next one
_SWEEP = 128  # keys whose changes are collected at once
_NEVER = 2**40


@inner
def _changes_of_spans(
    first: Array, starts: Array, ends: Array, row: int, rows: int, changes: Array, state: Array
) -> int:
    cursors, upcoming, toggles = state[0], state[1], state[2]  # a cursor is 2 * span + is_end
    for r in range(rows):
        cursors[r], upcoming[r] = 2 * first[row + r], starts[first[row + r]]
    count = word = 0
    while True:
        key = _NEVER
        for r in range(rows):
            key = min(key, upcoming[r])
        if key == _NEVER:
            return count
        reached = 0
        for r in range(rows):
            cursor, place, stop = cursors[r], upcoming[r], 2 * first[row + r + 1]
            while place < key + _SWEEP:
                toggles[place - key] ^= 1 << r
                reached = max(reached, place - key)
                cursor += 1
                if cursor == stop:
                    place = _NEVER
                else:
                    place = ends[cursor >> 1] if cursor & 1 else starts[cursor >> 1]
            cursors[r], upcoming[r] = cursor, place
        for j in range(reached + 1):
            if toggles[j]:
                word ^= toggles[j]
                changes[count, 0], changes[count, 1], toggles[j] = key + j, word, 0
                count += 1


@inner
def _changes_of_cells(cells: Array, row_step: int, rows: int, changes: Array, words: Array) -> int:
    kv_len = len(words) - 1
    for j in range(kv_len + 1):
        words[j] = 0
    for r in range(rows if row_step else 1):
        line, bits = cells[r * row_step :], 1 << r if row_step else _bits(0, rows)
        for j in range(kv_len):
            words[j] |= bits if line[j] else 0
    count = word = 0
    for j in range(kv_len + 1):
        changes[count, 0], changes[count, 1] = j, words[j]
        count += words[j] != word
        word = words[j]
    return count


@inner
def _bits(low: int, high: int) -> int:
    return (-2 << (high - 1)) ^ (-1 << low)


@inner
def _reach(word: int, grain: int) -> int:
    """The rows from a word's first to its last, widened to whole grains."""
    return _bits(trailing_zeros(word) & -grain, (TILE - leading_zeros(word) + grain - 1) & -grain)


@inner
def _gather_short(
    changes: Array, count: int, at: int, start: int, grain: int, words: Array
) -> tuple[int, int]:
    """Write words from `start` on while the same rows are live. Return the end, and those."""
    key = end = start
    reach = _reach(changes[at, 1], grain)
    while at + 1 < count:
        word, keys = changes[at, 1], changes[at + 1, 0] - key
        if keys >= (_LONG if word else _SHORT):
            break
        if word:
            if _reach(word, grain) != reach and end > start and end - start + keys > _SHORT:
                break
            reach, end = _reach(word | reach, grain), key + keys
        for j in range(key - start, key - start + keys):
            words[j] = word
        key, at = key + keys, at + 1
    return end, reach


@inner
def _cut(
    changes: Array,
    count: int,
    rows: int,
    grain: int,
    stretches: Array,
    words: Array,
    used: Array,
) -> int:
    """Append one tile's stretches and words, counting both in `used`. Return their cells."""
    opening, at, key, cells = used[0], 0, 0, 0
    while at + 1 < count:
        key, word, end = max(key, changes[at, 0]), changes[at, 1], changes[at + 1, 0]
        if word == 0 or key >= end:
            at += 1
            continue
        if end - key >= _LONG:
            end -= (end - key) % _ROUND if changes[at + 1, 1] else 0
            reach, step, written, words[used[1]] = _reach(word, grain), 0, 1, word
        else:
            end, reach = _gather_short(changes, count, at, key, grain, words[used[1] :])
            step, written = 1, end - key
        for j in range(written):
            word &= words[used[1] + j]
        full, row = word == reach & _bits(0, rows), trailing_zeros(reach)
        live = TILE - leading_zeros(reach) - row
        last, new = stretches[max(used[0] - 1, 0)], stretches[used[0]]
        adjoins = used[0] > opening and last.key + last.keys == key
        if adjoins and step and last.step and last.row == row and last.rows == live:
            last.keys += end - key
            used[1] += written
        else:
            new.key, new.keys, new.row, new.rows = key, end - key, row, live
            new.word, new.step = (FULL, 0) if full else (used[1], step)
            used[0] += 1
            used[1] += 0 if full else written
        cells += (end - key) * live
        key = end
    return cells


@entry
def _fill(
    shape: Shape,
    grain: int,
    spans: Any,
    cells: Any,
    tile: int,
    tiles: Array,
    stretches: Array,
    words: Array,
    used: Array,
) -> tuple[int, int, int]:
    """Go on from `tile` until done or out of room, counting stretches and words in `used`.

    Return the tile reached, and the room that it needs for each.
    """
    _, heads, q_len, kv_len = shape
    per_head, changes = (q_len + TILE - 1) // TILE, np.empty((0, 2), np.int64)
    if spans is not None:
        state = np.zeros((3, _SWEEP), np.int64)
    if cells is not None:
        line = np.empty(kv_len + 1, np.int64)
    while tile + 1 < len(tiles):
        head, row = tile // per_head, tile % per_head * TILE
        rows, most = min(TILE, q_len - row), kv_len + 1
        if spans is not None:
            row += head * q_len
            most = min(most, 2 * (spans[0][row + rows] - spans[0][row]))
        if most > len(changes):
            changes = np.empty((2 * most, 2), np.int64)
        if spans is not None:
            found = _changes_of_spans(spans[0], spans[1], spans[2], row, rows, changes, state)
        if cells is not None:
            flat, batch_step, head_step, row_step = cells
            at = head // heads * batch_step + head % heads * head_step + row * row_step
            found = _changes_of_cells(flat[at:], row_step, rows, changes, line)
        room = used[0] + 2 * found + 1, used[1] + min(kv_len, _LONG * found) + 1
        if room[0] > len(stretches) or room[1] > len(words):
            return tile, room[0], room[1]
        work = TILE_WORK + _cut(changes, found, rows, grain, stretches, words, used)
        tile += 1
        tiles[tile].stretch, tiles[tile].work = used[0], tiles[tile - 1].work + work
    return tile, 0, 0


def _with_room(array: Array, size: int) -> Array:
    if size <= len(array):
        return array
    grown = np.empty(2 * size, array.dtype)
    grown[: len(array)] = array
    return grown


def build(shape: Shape, grain: int, spans: Any, cells: Any) -> tuple[Array, Array, Array]:
    """The tiles, stretches and words of a mask, which is one of two and the other `None`.

    `spans` is `(first, starts, ends)`. `cells` is flat bytes and their batch, head and row steps.
    """
    count = shape[0] * shape[1] * ((shape[2] + TILE - 1) // TILE)
    tiles, tile, used = np.zeros(count + 1, TILE_FIELDS), 0, np.zeros(2, np.int64)
    stretches = np.empty(8 * count + 8 * TILE, STRETCH_FIELDS)  # enough for the usual masks
    words = np.empty(2 * TILE * count + _LONG * TILE, np.int64)
    while True:
        tile, most_stretches, most_words = _fill(
            shape, grain, spans, cells, tile, tiles, stretches, words, used
        )
        if tile == count:
            return tiles, stretches[: used[0]], words[: used[1]]
        stretches, words = _with_room(stretches, most_stretches), _with_room(words, most_words)
