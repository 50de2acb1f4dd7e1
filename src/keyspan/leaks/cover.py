"""Covering every hidden cell with few passes.

A pass changes all the keys that a set of rows may not see, and watches those rows. The fewest
passes are NP-hard to find. This takes `length - 1` for a causal mask, which is the fewest, a few
times the width for a window, and twice the logarithm of their number for documents.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keyspan.leaks import bitsets
from keyspan.leaks.influence import Influence, sets_by_sequence
from keyspan.mask.spans import Array


class _Group(NamedTuple):
    """Rows, the keys that any of them sees, and the keys that they must yet be tried against."""

    rows: int
    seen: int
    due: int = 0


class Pass(NamedTuple):
    """Change `keys`, and no output at `rows` may move. Both broadcast to `(batch, length)`."""

    keys: Array
    rows: Array


class Cover:
    """The passes that try each sequence against its own hidden keys, then against the others."""

    def __init__(self, influence: Influence, batch: int) -> None:
        self._checked, self._batch = influence.checked, batch
        self._length = length = influence.checked.shape[1]
        self._within = [
            groups([bits * bool(live) for bits, live in zip(sets, checked, strict=True)], length)
            for sets, checked in zip(
                sets_by_sequence(influence.allowed), self._checked, strict=True
            )
        ]
        self._across = groups([1 << b for b in range(batch)], batch)

    def __len__(self) -> int:
        return max(map(len, self._within)) + len(self._across)

    def within(self) -> Iterator[Pass]:
        idle = _Group(rows=0, seen=-1)
        for step in range(max(map(len, self._within))):
            now = [own[step] if step < len(own) else idle for own in self._within]
            keys = np.stack([bitsets.members(~group.seen, self._length) for group in now])
            yield Pass(keys, np.stack([bitsets.members(group.rows, self._length) for group in now]))

    def across(self) -> Iterator[Pass]:
        for group in self._across:
            watched = bitsets.members(group.rows, self._batch)[:, None]
            yield Pass(~watched, watched & self._checked)


def groups(sets: list[int], length: int) -> list[_Group]:
    """Groups in which each row meets each key that it does not see. An empty row is left out."""
    alike: dict[int, int] = {}
    for row, seen in enumerate(sets):
        if seen:
            alike[seen] = alike.get(seen, 0) | 1 << row
    merged: list[_Group] = []
    for group in _halves([_Group(rows, seen) for seen, rows in alike.items()], length):
        for place, other in enumerate(merged):
            if not (group.due & other.seen or group.seen & other.due):
                merged[place] = _Group(*(a | b for a, b in zip(group, other, strict=True)))
                break
        else:
            merged.append(group)
    return merged


def _halves(leaves: list[_Group], length: int) -> Iterator[_Group]:
    """Halve the rows again and again: each half is due the keys that only the other half sees."""
    rows = bitsets.union_tree([leaf.rows for leaf in leaves])
    seen = bitsets.union_tree([leaf.seen for leaf in leaves])
    parts = [(0, len(leaves), (1 << length) - 1)] if leaves else []
    while parts:
        start, end, outer = parts.pop(0)
        inner = bitsets.union(seen, start, end)
        if inner != outer:
            yield _Group(bitsets.union(rows, start, end), inner, outer & ~inner)
        if end - start > 1:
            middle = (start + end) // 2
            parts += [(start, middle, inner), (middle, end, inner)]
