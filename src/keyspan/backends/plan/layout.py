"""What a plan holds.

A *tile* is 64 queries. A *stretch* is a range of keys and the range of a tile's rows that see some
of them; a kernel computes it one *block* at a time. A *word* has bit `r` set where row `r` of the
tile sees a key. Keys in no stretch are hidden from the whole tile.
"""

import numpy as np

TILE = 64
TILE_WORK = 32 * TILE  # reading a tile's queries and writing its result, in cells

# Tiles run over (batch, heads, queries). One more entry closes the last tile.
TILE_FIELDS = np.dtype(
    [
        ("stretch", np.int64),  # the tile's first stretch
        ("work", np.int64),  # the cost of all tiles before it, in cells
    ]
)

# A tile's stretches rise and do not overlap.
STRETCH_FIELDS = np.dtype(
    [
        ("key", np.int64),
        ("keys", np.int64),
        ("row", np.int64),  # `row` and `rows` are multiples of the grain, and may pass `q_len`
        ("rows", np.int64),
        ("word", np.int64),  # key `key + j` has `words[word + j * step]`; FULL if all is visible
        ("step", np.int64),  # 1, or 0 where the keys share one word
    ]
)

FULL = -1
