"""What a plan holds: three arrays, of tiles, stretches and row bitmasks.

A *tile* is 64 consecutive queries of one head. A *stretch* is a range of keys, and the range of a
tile's rows that see some of them. Keys in no stretch are hidden from the whole tile. A *row
bitmask* belongs to one key, and has bit `r` set if row `r` of the tile sees it.

With a grain of 16, the second tile of a causal mask has these stretches:

    keys      rows     bitmasks
    0:64      0:64     FULL: these rows see all these keys
    64:80     0:64     one for each key
    80:96     16:64    one for each key
    96:112    32:64    one for each key
    112:128   48:64    one for each key

Under a key mask with holes, each tile has nearly the same long list of stretches. The plan then
stores one such list, and each tile *borrows* a range of it, which keeps the plan linear in size.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from keyspan.backends.jit import inner
from keyspan.mask.spans import Array, Shape

TILE = 64
# Work is counted in cells, which are pairs of a row and a key.
TILE_WORK = 32 * TILE  # what reading a tile's queries and writing its result is worth

# Tiles run over (batch, heads, queries). One more entry holds the work of all tiles.
TILE_FIELDS = np.dtype(
    [
        ("stretch", np.int64),  # the index of the first of the tile's own stretches
        ("stretches", np.int64),  # how many it has, with those that it borrows
        ("own_before", np.int64),  # how many of its own come before those that it borrows
        ("borrowed_stretch", np.int64),  # the index of the first that it borrows
        ("borrowed", np.int64),  # how many it borrows
        ("work", np.int64),  # the work of all tiles before it
    ]
)

# A tile's stretches are in the order of their keys, and do not overlap.
STRETCH_FIELDS = np.dtype(
    [
        ("key", np.int64),  # the first key
        ("keys", np.int64),  # how many
        ("row", np.int64),  # `row` and `rows` are multiples of the grain, and may pass `q_len`
        ("rows", np.int64),
        ("bitmask", np.int64),  # key `key + j` has `bitmasks[bitmask + j * step]`; or FULL
        ("step", np.int64),  # 1, or 0 where all keys have the same bitmask
    ]
)

FULL = -1
# A stretch with a bitmask for each key ends at each multiple of this. From there on, tiles that see
# the same keys have the same stretches, wherever they began.
SEAM = 256


class PlanAddresses(NamedTuple):
    """Where compiled code finds a plan's arrays."""

    tiles: int
    stretches: int
    bitmasks: int
    tiles_per_head: int
    tiles_batch_stride: int  # in bytes, and 0 where the mask broadcasts
    tiles_head_stride: int


class Plan:
    """The tiles, stretches and row bitmasks of a mask of `shape`, on the host."""

    def __init__(
        self,
        shape: Shape,
        tiles: Array,
        stretches: Array,
        bitmasks: Array,
        addresses: PlanAddresses,
    ) -> None:
        self.shape = shape
        self.tiles = tiles
        self.stretches = stretches
        self.bitmasks = bitmasks
        self.addresses = addresses
        self.tiles_per_head = addresses.tiles_per_head

    @functools.cached_property
    def heaviest_first(self) -> Array:
        """The mask's sequences, in falling order of work."""
        work_before = self.tiles["work"][:: self.shape[1] * self.tiles_per_head]
        return (work_before[:-1] - work_before[1:]).argsort()


@inner
def stretch_index(tile: Any, number: int) -> int:
    """Where the stretch `number` of a tile, which is a record of `TILE_FIELDS`, is in the plan."""
    if number < tile.own_before:
        return tile.stretch + number
    if number < tile.own_before + tile.borrowed:
        return tile.borrowed_stretch + number - tile.own_before
    return tile.stretch + number - tile.borrowed


@inner
def bit_range(low: int, high: int) -> int:
    """The int64 whose bits `low:high` are set, for `0 <= low < high <= 64`."""
    from_low = -1 << low
    from_high = -2 << (high - 1)  # a shift by 64 would be undefined
    return from_low ^ from_high
