"""One thread's scratch memory: a header that holds the address of each area, and then the areas.

Each kernel's file says which areas it uses, and for what. They are of four shapes, in float32:

    a line                  a lane for each query of a tile
    a block                 a line for each key of a block
    a transposed tile       a line for each column of a head
    rows                    `TILE` rows as wide as a head, `scratch.row_stride` bytes apart
"""

import functools
import itertools
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np

from keyspan.backends.cpu.arguments import Arguments, take_thread_number
from keyspan.backends.cpu.codegen import record_reader
from keyspan.backends.cpu.matrix import LINE_BYTES, Matrix, float_matrix
from keyspan.backends.cpu.prefetch import CACHE_LINE, PREFETCH_STACK_BYTES, clear_prefetches
from keyspan.backends.cpu.simd import FLOAT_BYTES, INT_BYTES, int_at, read_int, write_int
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE

BLOCK_KEYS = 64  # the most keys in a block

_GAP = 5 * CACHE_LINE  # after large areas, so that they do not all fall in the same cache sets


def _area_bytes(columns: int, row_stride: int) -> dict[str, int]:
    """The size of each area, in order."""
    lines = "row_max", "row_sum", "rescale", "inv_sum", "delta", "d_row_sum", "scale"
    carried_lines = "total_max", "total_sum"
    blocks = "scores", "d_scores", "bias", "score_derivative", "score_inputs", "keep"
    transposed_tiles = "q_lines", "d_out_lines"
    rows = "q_rows", "d_out_rows", "accumulator", "k_rows", "v_rows", "staging", "total"
    return {
        **dict.fromkeys(lines + carried_lines, LINE_BYTES),
        "bitmasks": BLOCK_KEYS * INT_BYTES,  # one for each line of a block
        "prefetches": PREFETCH_STACK_BYTES,
        **dict.fromkeys(blocks, BLOCK_KEYS * LINE_BYTES + _GAP),
        **dict.fromkeys(transposed_tiles, columns * LINE_BYTES + _GAP),
        **dict.fromkeys(rows, TILE * row_stride + _GAP),
        "extra": 0,  # as much more as a launch asks for
    }


_AREAS = list(_area_bytes(0, 0))
_AREA_COUNT = len(_AREAS)
# `started_rows` is how many rows of `accumulator` hold sums. The others count as zeros.
_HEADER = np.dtype([(name, np.int64) for name in (*_AREAS, "row_stride", "started_rows")])
Scratch = Annotated[Any, numba.from_dtype(_HEADER)]
_scratch_at = record_reader(numba.from_dtype(_HEADER))


def whole_cache_lines(size: int) -> int:
    """`size` bytes, rounded up."""
    return size + -size % CACHE_LINE


class ScratchLayout(NamedTuple):
    size: int
    row_stride: int
    offsets: Any  # an array with the start of each area
    offsets_address: int


@functools.lru_cache
def scratch_layout(dim: int, v_dim: int) -> ScratchLayout:
    row_stride = whole_cache_lines(FLOAT_BYTES * max(dim, v_dim, BLOCK_KEYS))
    columns = row_stride // FLOAT_BYTES
    if row_stride > LINE_BYTES:
        row_stride |= CACHE_LINE  # an odd number of cache lines spreads the rows over all sets
    sizes = _area_bytes(columns, row_stride).values()
    *starts, size = itertools.accumulate(sizes, initial=whole_cache_lines(_HEADER.itemsize))
    offsets = np.array(starts, np.int64)
    return ScratchLayout(size, row_stride, offsets, offsets.ctypes.data)


@inner
def take_scratch(args: Arguments) -> Scratch:
    """Give the calling thread its scratch, and fill in the header."""
    start = args.scratch.address + take_thread_number(args) * args.scratch_bytes
    for area in range(_AREA_COUNT):
        write_int(int_at(start, area), start + read_int(int_at(args.scratch_offsets, area)))
    scratch = _scratch_at(start)
    scratch.row_stride = args.scratch_row_stride
    clear_prefetches(scratch.prefetches)
    return scratch


@inner
def rows_in(scratch: Scratch, area: int, row: int) -> Matrix:
    """An area of rows, from `row` on."""
    return float_matrix(area + row * scratch.row_stride, scratch.row_stride)
