"""Which inputs each output may depend on.

A set of positions is a *bitset* here: a Python integer, whose `|` and `&` act on the whole set.
"""

import functools
import operator
from typing import NamedTuple

import numpy as np

from keyspan.mask.core import Mask
from keyspan.mask.spans import Array

RowSpans = list[tuple[int, int]]  # the start and end of each span of one row


class Allowed(NamedTuple):
    """What a mask permits. The arrays are `(batch, length)` bools, with the mask's own batch."""

    mask: Mask  # of one head: the inputs that each output may read
    checked: Array  # the rows that see something
    unseen: Array  # the keys that no row sees, which are padding as a rule


def allowed_by(mask: Mask, depth: int) -> Allowed:
    """Return what outputs may read after `depth` layers, each under all the heads of `mask`."""
    batch, heads, length, _ = mask.shape
    any_head = functools.reduce(operator.or_, (mask[:, head] for head in range(heads))).to("cpu")
    checked = any_head.row_counts()[:, 0].numpy() > 0
    unseen = any_head.key_counts()[:, 0].numpy() == 0
    reach = any_head
    if depth > 1:
        deeper = [_reach_after(_row_spans(any_head[b]), depth) for b in range(batch)]
        reach = _mask_from_bitsets(deeper)
    # A padded slot may read itself, as its residual and its query do. It reaches no other output.
    starts = np.broadcast_to(np.arange(length), unseen.shape)[:, None, :, None]
    own_slot = Mask.from_spans(starts, starts + unseen[:, None, :, None], length)
    return Allowed(mask=reach | own_slot, checked=checked, unseen=unseen)


def row_bitsets(mask: Mask) -> list[int]:
    """Return the keys of each row of a mask that has one sequence and one head."""
    return [_bitset(spans) for spans in _row_spans(mask)]


def bitset_to_bools(bits: int, length: int) -> Array:
    """Return the set as `length` bools. A negative number is the complement of a set."""
    bits &= (1 << length) - 1
    raw = np.frombuffer(bits.to_bytes((length + 7) // 8, "little"), np.uint8)
    return np.unpackbits(raw, count=length, bitorder="little").view(bool)


class RangeUnions:
    """A segment tree over bitsets, which gives the union of any run of them in logarithmic time."""

    def __init__(self, bitsets: list[int]) -> None:
        self._count = len(bitsets)
        self._nodes = [0] * self._count + bitsets
        for node in reversed(range(1, self._count)):
            self._nodes[node] = self._nodes[2 * node] | self._nodes[2 * node + 1]

    def union(self, start: int, end: int) -> int:
        """Return the union of `bitsets[start:end]`."""
        start, end = start + self._count, end + self._count
        bits = 0
        while start < end:
            if start & 1:
                bits |= self._nodes[start]
            if end & 1:
                bits |= self._nodes[end - 1]
            start, end = (start + 1) // 2, end // 2
        return bits


def _row_spans(mask: Mask) -> list[RowSpans]:
    starts, ends = (bounds[0, 0].numpy() for bounds in mask.to_spans())
    counts = (starts < ends).sum(1)
    return [
        list(zip(starts[row, :count].tolist(), ends[row, :count].tolist(), strict=True))
        for row, count in enumerate(counts)
    ]


def _bitset(spans: RowSpans) -> int:
    return sum((1 << end) - (1 << start) for start, end in spans)


def _reach_after(rows: list[RowSpans], depth: int) -> list[int]:
    """Return the keys that each row reaches in 1 to `depth` steps, as bitsets."""
    reach = [_bitset(spans) for spans in rows]
    for _ in range(depth - 1):
        before = reach.copy()
        unions = RangeUnions(before)
        for row, spans in enumerate(rows):
            for start, end in spans:
                reach[row] |= unions.union(start, end)
        if reach == before:
            break
    return reach


def _mask_from_bitsets(sequences: list[list[int]]) -> Mask:
    length = len(sequences[0])
    edges = {}  # each row's starts and ends, in turn: where a bit differs from the one before
    for b, rows in enumerate(sequences):
        for row, bits in enumerate(rows):
            edges[b, row] = np.flatnonzero(bitset_to_bools(bits ^ (bits << 1), length + 1))
    bounds = np.zeros((len(sequences), 1, length, max(map(len, edges.values()))), np.int32)
    for (b, row), own in edges.items():
        bounds[b, 0, row, : len(own)] = own
    return Mask.from_spans(bounds[..., ::2], bounds[..., 1::2], length)
