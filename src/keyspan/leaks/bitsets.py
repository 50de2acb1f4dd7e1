"""Sets of positions as Python integers, whose `|` and `&` work on whole sets at once."""

import numpy as np

from keyspan.mask.spans import Array


def members(bits: int, length: int) -> Array:
    """The set as `length` bools. A negative number is the complement of a set."""
    raw = (bits & (1 << length) - 1).to_bytes((length + 7) // 8, "little")
    return np.unpackbits(np.frombuffer(raw, np.uint8), count=length, bitorder="little").view(bool)


def union_tree(sets: list[int]) -> list[int]:
    """A segment tree over `sets`, for `union`."""
    tree = [0] * len(sets) + sets
    for node in reversed(range(1, len(sets))):
        tree[node] = tree[2 * node] | tree[2 * node + 1]
    return tree


def union(tree: list[int], start: int, end: int) -> int:
    """The union of `sets[start:end]`."""
    start, end, bits = start + len(tree) // 2, end + len(tree) // 2, 0
    while start < end:
        if start & 1:
            bits |= tree[start]
        if end & 1:
            bits |= tree[end - 1]
        start, end = (start + 1) // 2, end // 2
    return bits
