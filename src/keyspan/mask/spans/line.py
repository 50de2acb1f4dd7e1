"""Rows laid end to end on one line, a key apart so that their spans never touch.

Then one sort or one search serves all rows.
"""

import math
from collections.abc import Sequence

import numpy as np

from keyspan.mask.spans.store import Array, Spans, allocate


def to_line(spans: Spans) -> tuple[Array, Array]:
    origins = spans.owners()
    origins *= spans.shape[3] + 1
    return origins + spans.starts, np.add(origins, spans.ends, out=origins)


def from_line(shape: Sequence[int], starts: Array, ends: Array) -> Spans:
    """From sorted spans that neither touch nor are empty."""
    rows, (owners, keys) = math.prod(shape[:3]), np.divmod(starts, shape[3] + 1)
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
    """From spans on the line that may be unsorted, overlapping or empty."""
    live = starts < ends
    starts, ends = starts[live], ends[live]
    starts.sort(kind="stable")  # linear on runs that are in order
    ends.sort(kind="stable")
    apart = np.ones(len(starts) + 1, bool)
    apart[1:-1] = starts[1:] > ends[:-1]
    return from_line(shape, starts[apart[:-1]], ends[apart[1:]])
