"""Covering every hidden cell with few passes.

A pass changes all the keys that a set of rows may not see, and watches those rows. The fewest
passes are NP-hard to find. This takes `length - 1` for a causal mask, which is the fewest, a few
times the width for a window, and twice the logarithm of their number for documents.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keyspan.leaks.allowed import Allowed, RangeUnions, bitset_to_bools, row_bitsets
from keyspan.mask.spans import Array


class Pass(NamedTuple):
    """Change `keys`, and no output at `rows` may move. Both broadcast to `(batch, length)`."""

    keys: Array
    rows: Array


class _RowGroup(NamedTuple):
    """Rows that one pass watches together. Each field is a bitset."""

    rows: int
    seen: int  # the keys that any of the rows sees; the pass changes all others
    untried: int = 0  # the hidden keys that no other pass tries against these rows


_IDLE = _RowGroup(rows=0, seen=-1)  # watches no row and changes no key


class Cover:
    """The passes that try each sequence against its own hidden keys, and against the others."""

    def __init__(self, allowed: Allowed, batch: int) -> None:
        self._checked, self._batch = allowed.checked, batch
        self._length = allowed.checked.shape[1]
        self._groups_by_sequence = []
        for b, checked in enumerate(allowed.checked):
            seen = row_bitsets(allowed.mask[b])
            watched = {row: seen[row] for row in np.flatnonzero(checked).tolist()}
            self._groups_by_sequence.append(_row_groups(watched, self._length))
        # Between sequences the problem is the same, with each sequence a row that sees itself.
        self._sequence_groups = _row_groups({b: 1 << b for b in range(batch)}, batch)
        self.within_count = max(map(len, self._groups_by_sequence))
        self.across_count = len(self._sequence_groups)

    def within(self, index: int) -> Pass:
        """Return one of the `within_count` passes that change hidden keys in every sequence."""
        groups = [own[index] if index < len(own) else _IDLE for own in self._groups_by_sequence]
        keys = [bitset_to_bools(~group.seen, self._length) for group in groups]
        rows = [bitset_to_bools(group.rows, self._length) for group in groups]
        return Pass(np.stack(keys), np.stack(rows))

    def across(self, index: int) -> Pass:
        """Return one of the `across_count` passes that change some sequences and watch the rest."""
        watched = bitset_to_bools(self._sequence_groups[index].rows, self._batch)[:, None]
        return Pass(keys=~watched, rows=watched & self._checked)


def _row_groups(seen_by_row: dict[int, int], length: int) -> list[_RowGroup]:
    """Group the rows so that each is watched, in some group, while each key it lacks changes."""
    rows_by_seen: dict[int, int] = defaultdict(int)
    for row, seen in seen_by_row.items():
        rows_by_seen[seen] |= 1 << row
    equal_rows = [_RowGroup(rows, seen) for seen, rows in rows_by_seen.items()]

    merged: list[_RowGroup] = []
    for group in _halves(equal_rows, length):
        for index, other in enumerate(merged):
            # Two groups can share a pass if neither sees a key that the other must try.
            if not (group.untried & other.seen or group.seen & other.untried):
                merged[index] = _RowGroup(
                    rows=group.rows | other.rows,
                    seen=group.seen | other.seen,
                    untried=group.untried | other.untried,
                )
                break
        else:
            merged.append(group)
    return merged


def _halves(groups: list[_RowGroup], length: int) -> Iterator[_RowGroup]:
    """Halve the list again and again. Each half must try the keys that only the other half sees."""
    rows = RangeUnions([group.rows for group in groups])
    seen = RangeUnions([group.seen for group in groups])
    every_key = (1 << length) - 1
    queue = deque([(0, len(groups), every_key)] if groups else [])
    while queue:
        start, end, parent_seen = queue.popleft()
        own_seen = seen.union(start, end)
        if own_seen != parent_seen:
            yield _RowGroup(rows.union(start, end), own_seen, untried=parent_seen & ~own_seen)
        if end - start > 1:
            middle = (start + end) // 2
            queue.extend([(start, middle, own_seen), (middle, end, own_seen)])
