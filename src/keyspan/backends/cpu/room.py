"""One thread's scratch memory, and the record at its start that says where each area is."""

import functools
from typing import Any

import numba
import numpy as np

from keyspan.backends.cpu.codegen import record_reader
from keyspan.backends.cpu.matrix import LINE, Matrix, floats
from keyspan.backends.cpu.prefetch import WISHES_BYTES, forget
from keyspan.backends.cpu.simd import take_ticket, write_int
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE

KEYS = 64  # the most keys in a block

# Each field is an address. A *line* holds one float32 for each query of a tile.
_LINES = ("peak", "total", "rescale", "inverse", "delta", "d_total")
_LISTS = ("words", "wishes")  # a word for each key of a block; what to prefetch
_BLOCKS = ("scores", "slopes", "bias", "bends", "keep")  # a line for each key of a block
_LANES = ("query_lanes", "upstream_lanes")  # a line for each column of a head
_ROWS = (
    "queries",
    "upstream",
    "result",
    "keys",
    "values",
    "via",
)  # float32 rows, `row` bytes apart
_AREAS = (*_LINES, *_LISTS, *_BLOCKS, *_LANES, *_ROWS)

ROOM = numba.from_dtype(np.dtype([(name, np.int64) for name in (*_AREAS, "spare", "row", "ready")]))
Room = Any

_GAP = 320  # between areas, so that their lines do not all fall in the same sets of the cache
_HEADER = 256
_FIXED = (*[LINE] * len(_LINES), 8 * KEYS, WISHES_BYTES, *[KEYS * LINE + _GAP] * len(_BLOCKS))
_FIXED_BYTES, _LANE_AREAS, _ROW_AREAS = _HEADER + sum(_FIXED), len(_LANES), len(_ROWS)


def _sizes(dim: int, v_dim: int) -> tuple[int, int, int]:
    """The bytes of a row, of an area of lanes, and of an area of rows."""
    columns = (max(dim, v_dim, KEYS) + 15) // 16 * 16
    row = 4 * (columns | 16 if columns > TILE else columns)
    return row, columns * LINE + _GAP, KEYS * row + _GAP


@functools.lru_cache
def room_bytes(dim: int, v_dim: int) -> int:
    _, lanes, rows = _sizes(dim, v_dim)
    return _FIXED_BYTES + _LANE_AREAS * lanes + _ROW_AREAS * rows


_compiled_sizes = inner(_sizes)
_room_at = record_reader(ROOM)


@inner
def rows_in(room: Room, area: int, row: int) -> Matrix:
    """An area of rows, from `row` on."""
    return floats(area + row * room.row, room.row)


@inner
def take_room(job: Any) -> Room:
    """The next room of the job's scratch. `spare` is what follows its areas."""
    start = job.scratch + take_ticket(job.counters + 8) * job.room
    row, lanes, rows = _compiled_sizes(job.dim, job.v_dim)
    fixed, at = len(_FIXED), start + _HEADER
    for field in range(fixed + _LANE_AREAS + _ROW_AREAS + 1):
        write_int(start + 8 * field, at)
        at += _FIXED[field] if field < fixed else lanes if field < fixed + _LANE_AREAS else rows
    room = _room_at(start)
    room.row = row
    forget(room.wishes)
    return room
