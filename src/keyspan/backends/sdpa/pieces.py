"""Reading a mask as the independent pieces that FlashAttention's varlen kernel runs.

A *piece* is some queries and a list of keys, which the kernel treats as one sequence. One call
gives all of its pieces the same window `(left, right)`, aligned at the bottom right: with `m`
queries and `n` keys, query `i` stands at `p = i + n - m` and sees keys `p - left` to `p + right`.
-1 is no limit, so `(-1, -1)` is full attention and `(-1, 0)` is causal.

A row continues the piece of the row before it if it sees the same keys, but for at most one that
has left at the bottom and one that has joined at the top. Keys need not be adjacent, and several
pieces may list the same key. So a branch of a prefix tree is a piece, over its ancestors' keys and
its own.
"""

from typing import NamedTuple

import numpy as np

from keyspan.mask import spans
from keyspan.mask.spans import Array, Spans
from keyspan.mask.spans.line import concatenated_ranges
from keyspan.mask.spans.store import from_rows

NO_LIMIT = -1
FULL_WINDOW = (NO_LIMIT, NO_LIMIT)

MOST_SEQUENCES = 65535  # or pieces, in one launch: they lie along an axis of the CUDA grid
_MOST_SPANS_PER_ROW = 32  # a mask with more is too scattered to be worth a search for pieces
_ROWS_PER_PIECE = 128  # the backward kernel pads its buffer for each piece by this many rows
_FREE_PADDING = 2**14  # this many of those rows cost too little to count


class Pieces(NamedTuple):
    """One call of the kernel. A token's number is `sequence * length + position`."""

    queries: Array  # the tokens to gather, piece after piece
    keys: Array
    cu_queries: Array  # where each piece starts among them, and where the last one ends
    cu_keys: Array
    most_queries: int  # in one piece
    most_keys: int
    window: tuple[int, int]
    bounds: Array  # (2, queries): the range of the gathered keys that each query sees


class _Rows(NamedTuple):
    """Rows that see something, and how each differs from the one before it."""

    tokens: Array
    counts: Array  # how many keys it sees
    highest: Array  # the last of them
    continues: Array  # whether it can continue the piece of the row before
    left: Array  # whether the lowest key of the row before has left
    joined: Array  # whether a new highest key has joined


def find_pieces(mask: Spans, batch: int, most_copies: int) -> list[Pieces] | None:
    """Return one or two calls that hold every row that sees something, or `None` if there are none.

    The keys that a call gathers, and its padding, are at most `most_copies` times the batch.
    """
    stored = mask.pool if isinstance(mask, spans.Shared) else mask
    if mask.shape[1] > 1 or stored.count > _MOST_SPANS_PER_ROW * mask.rows + mask.shape[3]:
        return None
    mask = spans.expand(mask, (batch, *mask.shape[1:]))
    live = np.flatnonzero(spans.row_counts(mask))
    if not len(live):
        return None
    rows = _compare_rows(mask, live)
    if call := _one_call(mask, rows, most_copies):
        return [call]
    # Runs of equal rows, such as padded rows after causal ones, can have a call of their own.
    repeats = rows.continues & ~rows.left & ~rows.joined
    in_run = repeats | np.roll(repeats, -1)
    groups = []
    if in_run.any():
        groups.append(_Rows(*(field[in_run] for field in rows._replace(continues=repeats))))
    if not in_run.all():
        groups.append(_compare_rows(mask, live[~in_run]))
    calls = [call for group in groups if (call := _one_call(mask, group, most_copies))]
    return calls if len(calls) == len(groups) else None


def _take_rows(mask: Spans, tokens: Array) -> Spans:
    return from_rows((1, 1, len(tokens), mask.shape[3]), mask, tokens)


def _compare_rows(mask: Spans, tokens: Array) -> _Rows:
    previous = np.roll(tokens, 1)
    own = _take_rows(mask, tokens)
    counts = spans.row_counts(own).ravel()
    both = spans.intersection(own, _take_rows(mask, previous), own.shape)
    shared = spans.row_counts(both).ravel()
    lowest, highest = _extremes(own)
    left = lowest > np.roll(lowest, 1)
    joined = highest > np.roll(highest, 1)

    continues = (shared > 0) & (np.roll(counts, 1) - shared == left) & (counts - shared == joined)
    continues &= tokens // mask.shape[2] == previous // mask.shape[2]
    continues[0] = False
    return _Rows(tokens, counts, highest, continues, left, joined)


def _extremes(mask: Spans) -> tuple[Array, Array]:
    """The first and the last key of each row."""
    if isinstance(mask, spans.Shared):
        lowest, highest = _extremes(mask.pool)
        return lowest[mask.index], highest[mask.index]
    return mask.starts[mask.first[:-1]], mask.ends[mask.first[1:] - 1] - 1


def _one_call(mask: Spans, rows: _Rows, most_copies: int) -> Pieces | None:
    """The call that holds `rows`, if their pieces fit one window and are few and small enough."""
    batch, _, q_len, kv_len = mask.shape
    first_rows = np.flatnonzero(~rows.continues)
    cu_queries = np.append(first_rows, len(rows.tokens))
    piece = np.cumsum(~rows.continues) - 1

    # Count keys along each piece's own list, in which a row sees one range.
    have_left = np.cumsum(rows.left & rows.continues)
    starts = have_left - have_left[first_rows][piece]
    ends = starts + rows.counts
    query_counts = np.diff(cu_queries)
    key_counts = ends[cu_queries[1:] - 1]
    cu_keys = np.append(0, key_counts.cumsum())

    padding = len(first_rows) * _ROWS_PER_PIECE
    if (
        len(first_rows) > MOST_SEQUENCES
        or padding > max(most_copies * batch * max(q_len, kv_len), _FREE_PADDING)
        or cu_keys[-1] > min(most_copies * batch * kv_len, 2**31 - 1)
    ):
        return None
    positions = np.arange(len(piece)) - first_rows[piece] + (key_counts - query_counts)[piece]
    window = _window(positions, starts, ends, key_counts[piece])
    if window is None:
        return None

    # A piece's keys are those of its first row, and then each that joins.
    keys = np.empty(cu_keys[-1], np.int64)
    opening = spans.listed(_take_rows(mask, rows.tokens[first_rows]))
    places = concatenated_ranges(cu_keys[:-1], rows.counts[first_rows])
    keys[places] = concatenated_ranges(opening.starts, opening.ends - opening.starts)
    bounds = np.stack([starts, ends]) + cu_keys[piece]
    keys[bounds[1] - 1] = rows.highest
    keys += (rows.tokens[first_rows] // q_len * kv_len).repeat(key_counts)
    return Pieces(
        queries=rows.tokens,
        keys=keys,
        cu_queries=cu_queries.astype(np.int32),
        cu_keys=cu_keys.astype(np.int32),
        most_queries=int(query_counts.max()),
        most_keys=int(key_counts.max()),
        window=window,
        bounds=bounds,
    )


def _window(
    positions: Array, starts: Array, ends: Array, key_counts: Array
) -> tuple[int, int] | None:
    """The window under which each row, standing at its position, sees just `starts:ends`."""
    has_left = starts.any()
    has_right = (ends < key_counts).any()
    if not (has_left or has_right):
        return FULL_WINDOW
    # The kernel drops a limit that exceeds the keys, which is wrong if there are more queries.
    if positions.min() < 0:
        return None
    left = max(int((positions - starts).max()), 0)
    right = max(int((ends - 1 - positions).max()), 0)
    fits_left = np.array_equal(starts, np.maximum(positions - left, 0))
    fits_right = np.array_equal(ends, np.minimum(positions + right + 1, key_counts))
    if not (fits_left and fits_right):
        return None
    return left if has_left else NO_LIMIT, right if has_right else NO_LIMIT
