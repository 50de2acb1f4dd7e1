"""The line: all rows laid end to end, one key apart so that the spans of two rows never touch.

Key `j` of row `r` is at `r * (kv_len + 1) + j`. One sort or one search then serves every row.
"""

import math
from collections.abc import Sequence

import numpy as np

from keyspan.mask.spans.store import Array, Spans, allocate


def from_line(shape: Sequence[int], starts: Array, ends: Array) -> Spans:
    """Split spans on the line into rows. They must be sorted, and neither touch nor be empty."""
    rows = math.prod(shape[:3])
    owners, keys = np.divmod(starts, shape[3] + 1)
    counts = np.bincount(owners, minlength=rows)
    empty = rows - int(np.count_nonzero(counts))
    spans = allocate(shape, len(starts) + empty)
    if not spans.single:
        np.maximum(counts, 1).cumsum(out=spans.first[1:])
    places: Array | slice = slice(None)
    if empty:
        spans.starts[:] = spans.ends[:] = 0
        places = np.arange(len(starts)) + (counts == 0).cumsum()[owners]
    spans.starts[places], spans.ends[places] = keys, ends - starts + keys
    return spans


def merged(shape: Sequence[int], starts: Array, ends: Array) -> Spans:
    """Split spans on the line into rows. They may be unsorted, overlap or be empty."""
    live = starts < ends
    starts, ends = starts[live], ends[live]
    starts.sort(kind="stable")  # linear on runs that are in order
    ends.sort(kind="stable")
    apart = np.ones(len(starts) + 1, bool)
    apart[1:-1] = starts[1:] > ends[:-1]
    return from_line(shape, starts[apart[:-1]], ends[apart[1:]])


def concatenated_ranges(starts: Array, sizes: Array) -> Array:
    """Return the numbers of each range of `sizes[i]` from `starts[i]` on, one range after another.

    >>> concatenated_ranges(np.array([4, 0]), np.array([2, 3]))
    array([4, 5, 0, 1, 2])
    """
    places = sizes.cumsum(dtype=np.int64) - sizes  # where each range starts in the result
    shifts = (starts - places).repeat(sizes)
    return shifts + np.arange(len(shifts))
