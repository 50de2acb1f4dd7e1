"""Which inputs each output may depend on."""

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keyspan.leaks import bitsets
from keyspan.mask.builders import window
from keyspan.mask.core import Mask
from keyspan.mask.spans import Array

Rows = list[list[tuple[int, int]]]  # the spans of each row of one sequence


class Influence(NamedTuple):
    """What a mask permits. The arrays are `(batch, length)`, with the mask's own batch."""

    allowed: Mask  # of one head
    checked: Array  # the rows that see something
    padding: Array  # the keys that no row sees


def influence_of(mask: Mask, depth: int) -> Influence:
    """The union of the mask's heads and the diagonal, applied `depth` times."""
    batch, heads, length, _ = mask.shape
    seen = functools.reduce(operator.or_, (mask[:, head] for head in range(heads))).to("cpu")
    allowed = seen | window(length, left=0, right=0)
    if depth > 1:
        deeper = [_deepened(_rows(allowed[b]), depth) for b in range(batch)]
        allowed = _mask_of(deeper)
    return Influence(
        allowed, seen.row_counts()[:, 0].numpy() > 0, seen.key_counts()[:, 0].numpy() == 0
    )


def sets_by_sequence(mask: Mask) -> Iterator[list[int]]:
    """For each sequence of a one-head mask, the keys of each row as a bit set."""
    return (_sets(_rows(mask[b])) for b in range(mask.shape[0]))


def _rows(mask: Mask) -> Rows:
    starts, ends = (bounds[0, 0].numpy() for bounds in mask.to_spans())
    counts = (starts < ends).sum(1)
    return [
        list(zip(starts[i, :count].tolist(), ends[i, :count].tolist(), strict=True))
        for i, count in enumerate(counts)
    ]


def _sets(rows: Rows) -> list[int]:
    return [sum((1 << end) - (1 << start) for start, end in row) for row in rows]


def _deepened(rows: Rows, depth: int) -> list[Array]:
    """Each row's starts and ends, in turn, after `depth` steps along `rows`."""
    reach = _sets(rows)
    for _ in range(depth - 1):
        union = functools.partial(bitsets.union, bitsets.union_tree(reach))
        before = reach
        reach = [functools.reduce(operator.or_, (union(*span) for span in row)) for row in rows]
        if reach == before:
            break
    return [np.flatnonzero(bitsets.members(bits ^ bits << 1, len(rows) + 1)) for bits in reach]


def _mask_of(sequences: list[list[Array]]) -> Mask:
    length, most = len(sequences[0]), max(len(row) for rows in sequences for row in rows)
    bounds = np.zeros((len(sequences), 1, length, most), np.int32)
    for b, rows in enumerate(sequences):
        for i, row in enumerate(rows):
            bounds[b, 0, i, : len(row)] = row
    return Mask.from_spans(bounds[..., ::2], bounds[..., 1::2], length)
