"""The scores of up to four queries, straight from the keys.

Decoding waits for memory, and a transposed copy of the keys would crowd them out of the cache. So
each square of keys is transposed in registers. The sums keep the order of `scores.dots`.
"""

from numba import types
from numba.core import cgutils

from keyspan.backends.cpu.codegen import F32, I64, Builder, Value, primitive, shared
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.job import JOB, Record
from keyspan.backends.cpu.matrix import (
    LINE,
    MATRIX,
    Matrix,
    emit_columns,
    holds_vectors,
    part,
    stage,
)
from keyspan.backends.cpu.prefetch import grant_some
from keyspan.backends.cpu.room import ROOM, Room, rows_in
from keyspan.backends.cpu.simd import emit_fma, emit_load, emit_splat, i64, splat, store, vector

FEW_LINES = 4
_SUMS = types.UniTuple(vector, FEW_LINES)


@primitive(_SUMS(_SUMS, MATRIX, i64, MATRIX, i64))
def _add_square(
    b: Builder, old: Value, queries: Value, lines: Value, keys: Value, count: Value
) -> Value:
    """Lines past `lines` repeat the last."""
    sums, rows = cgutils.unpack_tuple(b, old), [b.extract_value(queries, 0)]
    for line in range(1, FEW_LINES):
        more = b.icmp_signed("<", I64(line), lines)
        rows.append(b.add(rows[-1], b.select(more, b.extract_value(queries, 1), I64(0))))
    for d, column in enumerate(emit_columns(b, keys, count)):
        numbers = [emit_splat(b, emit_load(b, b.add(row, I64(4 * d)), F32)) for row in rows]
        sums = [emit_fma(b, x, column, total) for x, total in zip(numbers, sums, strict=True)]
    return cgutils.pack_array(b, sums)


@shared(JOB, ROOM, MATRIX, i64, i64)
def key_dots(job: Record, room: Room, keys: Matrix, count: int, lines: int) -> None:
    """Put `room.queries @ keysᵀ` in `room.scores`."""
    queries, zero, dim, wishes = rows_in(room, room.queries, 0), splat(0.0), job.dim, room.wishes
    for key in range(0, count, LANES):
        some, left = part(keys, key, 0), min(count - key, LANES)
        if not holds_vectors(keys, dim):
            stage(rows_in(room, room.via, 0), some, left, dim, 1.0)
            some = rows_in(room, room.via, 0)
        totals = zero, zero, zero, zero
        for start in range(0, dim, job.piece):
            sums = zero, zero, zero, zero
            for d in range(start, min(start + job.piece, dim), LANES):
                grant_some(wishes)
                if left == LANES:
                    sums = _add_square(sums, part(queries, 0, d), lines, part(some, 0, d), LANES)
                else:
                    sums = _add_square(sums, part(queries, 0, d), lines, part(some, 0, d), left)
            totals = (
                totals[0] + sums[0],
                totals[1] + sums[1],
                totals[2] + sums[2],
                totals[3] + sums[3],
            )
        for line in range(FEW_LINES):
            store(room.scores + line * LINE + 4 * key, totals[line])
