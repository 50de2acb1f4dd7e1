"""Copying matrices between tensors, of any dtype and strides, and float32 scratch.

In scratch, each row of a matrix is padded to whole vectors. A *line* is a row of `TILE` float32s,
which has a lane for each query of a tile.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from keyspan.backends.cpu.codegen import I64, Builder, Value, numba_type, opaque, primitive, shared
from keyspan.backends.cpu.dtypes import (
    BFLOAT16,
    FLOAT32,
    SHORT_BYTES,
    for_each_dtype,
    itemsize,
    load_as,
    load_first,
    store_as,
    store_first,
)
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.prefetch import prefetch_some
from keyspan.backends.cpu.simd import (
    FLOAT_BYTES,
    INTS,
    VECTOR_BYTES,
    Vector,
    differs,
    emit_load,
    emit_offset,
    emit_splat,
    emit_store,
    f32,
    float_at,
    fma,
    i64,
    load,
    note_non_finite,
    read_float,
    splat,
    store,
)
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE

LINE_BYTES = FLOAT_BYTES * TILE
# Rows that lie further apart than this share a few sets of the cache, and push each other out.
_NEAR_ROWS = 2 * LINE_BYTES


class Matrix(NamedTuple):
    address: int
    row_stride: int
    column_stride: int
    dtype: int


MATRIX = numba_type(Matrix)


@primitive(MATRIX(i64, i64))
def float_matrix(builder: Builder, address: Value, row_stride: Value) -> Value:
    """A matrix whose rows are adjacent float32s."""
    return cgutils.pack_array(builder, [address, row_stride, I64(FLOAT_BYTES), I64(FLOAT32)])


def _emit_element(builder: Builder, matrix: Value, row: Value, column: Value) -> Value:
    """The address of one element."""
    address, row_stride, column_stride, _ = cgutils.unpack_tuple(builder, matrix)
    row_start = emit_offset(builder, address, row_stride, row)
    return emit_offset(builder, row_start, column_stride, column)


element = primitive(i64(MATRIX, i64, i64))(_emit_element)


@primitive(MATRIX(MATRIX, i64, i64))
def submatrix(builder: Builder, matrix: Value, row: Value, column: Value) -> Value:
    """`matrix[row:, column:]`."""
    return builder.insert_value(matrix, _emit_element(builder, matrix, row, column), 0)


@primitive(MATRIX(MATRIX))
def transposed(builder: Builder, matrix: Value) -> Value:
    """A view with the strides swapped."""
    address, row_stride, column_stride, dtype = cgutils.unpack_tuple(builder, matrix)
    return cgutils.pack_array(builder, [address, column_stride, row_stride, dtype])


@primitive(i64(i64, i64, i64))
def cell(builder: Builder, lines: Value, line: Value, lane: Value) -> Value:
    """The address of one lane of one line, in an area of lines."""
    line_start = emit_offset(builder, lines, I64(LINE_BYTES), line)
    return emit_offset(builder, line_start, I64(FLOAT_BYTES), lane)


@inner
def holds_vectors(matrix: Matrix, columns: int) -> bool:
    """Whether each row is whole vectors of float32, which can be loaded as they are."""
    return matrix.dtype == FLOAT32 and matrix.column_stride == FLOAT_BYTES and columns % LANES == 0


@for_each_dtype
def _copy_whole_vectors_in(
    dtype: int, target: Matrix, source: Matrix, rows: int, columns: int, factor: Vector
) -> Vector:
    non_finite = splat(0.0)
    for row in range(rows):
        target_row = element(target, row, 0)
        source_row = element(source, row, 0)
        for column in range(0, columns, LANES):
            x = load_as(dtype, source_row + column * itemsize(dtype)) * factor
            store(float_at(target_row, column), x)
            non_finite = note_non_finite(non_finite, x)
    return non_finite


@shared
def copy_in(target: Matrix, source: Matrix, rows: int, columns: int, factor: float) -> bool:
    """Copy `source * factor` into scratch, padded with zeros. Return whether all is finite."""
    factors = splat(factor)
    whole = columns & -LANES if source.column_stride == itemsize(source.dtype) else 0
    non_finite = _copy_whole_vectors_in(source.dtype, target, source, rows, whole, factors)
    for column in range(whole, columns, LANES):
        for row in range(rows):
            at = element(source, row, column)
            x = load_first(source.dtype, at, source.column_stride, columns - column) * factors
            store(element(target, row, column), x)
            non_finite = note_non_finite(non_finite, x)
    return differs(non_finite, splat(0.0)) == 0


@for_each_dtype
def _copy_rows_out(
    dtype: int, target: Matrix, source: Matrix, rows: int, columns: int, row_factors: int
) -> Vector:
    zero = splat(0.0)  # adding it removes the sign of a zero, which a hidden value could have set
    non_finite = zero
    whole = columns & -LANES
    for row in range(rows):
        target_row = element(target, row, 0)
        source_row = element(source, row, 0)
        factor = splat(read_float(float_at(row_factors, row))) if row_factors else splat(1.0)
        for column in range(0, whole, LANES):
            x = fma(load(float_at(source_row, column)), factor, zero)
            store_as(dtype, target_row + column * itemsize(dtype), x)
            non_finite = note_non_finite(non_finite, x)
        if whole < columns:
            x = fma(load(float_at(source_row, whole)), factor, zero)
            store_first(dtype, target_row + whole * itemsize(dtype), x, columns - whole)
            non_finite = note_non_finite(non_finite, x)
    return non_finite


@shared
def copy_out(target: Matrix, source: Matrix, rows: int, columns: int, row_factors: int) -> bool:
    """Copy from scratch to rows of adjacent numbers. Return whether all is finite.

    `row_factors` is the address of a factor for each row, or 0 for none.
    """
    non_finite = _copy_rows_out(target.dtype, target, source, rows, columns, row_factors)
    return differs(non_finite, splat(0.0)) == 0


@shared
def fill_with_zeros(target: Matrix, rows: int, columns: int) -> None:
    """Write zeros over rows of adjacent numbers."""
    zero = splat(0.0)
    width = columns * itemsize(target.dtype)
    if width == target.row_stride and rows > 0:  # with no gaps, the rows are one long row
        width *= rows
        rows = 1
    for row in range(rows):
        start = element(target, row, 0)
        end = start + width
        if width < VECTOR_BYTES:  # zero has the same bits in every dtype
            for at in range(start, end, LANES * SHORT_BYTES):
                store_first(BFLOAT16, at, zero, (end - at) // SHORT_BYTES)
            continue
        store(start, zero)  # the first and last vectors overlap the aligned ones between them
        for at in range((start + VECTOR_BYTES) & -VECTOR_BYTES, end - VECTOR_BYTES, VECTOR_BYTES):
            store(at, zero)
        store(end - VECTOR_BYTES, zero)


@inner
def all_finite(matrix: Matrix, rows: int, columns: int) -> bool:
    """Whether a float32 matrix, whose rows are padded to whole vectors, has no NaN or Inf."""
    non_finite = splat(0.0)
    for row in range(rows):
        for column in range(0, columns, LANES):
            non_finite = note_non_finite(non_finite, load(element(matrix, row, column)))
    return differs(non_finite, splat(0.0)) == 0


@inner
def as_float32(source: Matrix, rows: int, columns: int, staging: Matrix) -> Matrix:
    """`source` itself if `matmul` reads it well as it is, and otherwise a copy in `staging`."""
    if holds_vectors(source, columns) and source.row_stride <= _NEAR_ROWS:
        return source
    copy_in(staging, source, rows, columns, factor=1.0)
    return staging


def _emit_transposed_square(builder: Builder, rows: list[Value]) -> list[Value]:
    """Transpose `LANES` vectors: within each quad of four lanes, which is cheap, then the quads.

    A shuffle picks lanes from two vectors, and numbers those of the second from `LANES` on.
    """

    def shuffle(xs: list[Value], ys: list[Value], picks: list[int]) -> list[Value]:
        order = ir.Constant(INTS, picks)
        return [builder.shuffle_vector(x, y, order) for x, y in zip(xs, ys, strict=True)]

    # In each quad, interleave the low two lanes of both vectors, or the high two.
    low = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)]
    high = [pick + 2 for pick in low]
    sets = [rows[place::4] for place in range(4)]  # set i has row i of every four rows
    for _ in range(2):
        sets = [shuffle(sets[i], sets[i + 2], picks) for i in range(2) for picks in (low, high)]
    # Take the even quads of both vectors, or the odd ones.
    even = [lane // 4 * 8 + lane % 4 for lane in range(LANES)]
    odd = [pick + 4 for pick in even]
    quads = LANES // 4
    for _ in range(quads.bit_length() - 1):
        sets = [shuffle(xs[::2], xs[1::2], even) + shuffle(xs[::2], xs[1::2], odd) for xs in sets]
    return [sets[place][quad] for quad in range(quads) for place in range(4)]


def emit_columns(builder: Builder, square: Value, rows: Value) -> list[Value]:
    """The first `LANES` columns of a float32 matrix, as vectors.

    Past `rows`, the last row is repeated, so that nothing is read out of bounds.
    """
    at, row_stride, _, _ = cgutils.unpack_tuple(builder, square)
    vectors = []
    for row in range(LANES):
        at = opaque(builder, at)  # or LLVM keeps every row's address, on the stack
        vectors.append(emit_load(builder, at))
        has_next = builder.icmp_signed("<", I64(row + 1), rows)
        at = builder.add(at, builder.select(has_next, row_stride, I64(0)))
    return _emit_transposed_square(builder, vectors)


@primitive(types.void(i64, MATRIX, i64, f32))
def _transpose_square(
    builder: Builder, lines: Value, square: Value, rows: Value, factor: Value
) -> None:
    factors = emit_splat(builder, factor)
    for line, column in enumerate(emit_columns(builder, square, rows)):
        at = builder.add(lines, I64(line * LINE_BYTES))
        emit_store(builder, at, builder.fmul(column, factors))


@shared
def transpose_in(
    lines: int,
    source: Matrix,
    rows: int,
    columns: int,
    factor: float,
    staging: Matrix,
    prefetches: int,
) -> None:
    """Copy `source * factor` to `lines`, with a line for each column and a lane for each row.

    Rows that are not float32 vectors pass through `staging`. `prefetches` is a stack, or 0.
    """
    for row in range(0, rows, LANES):
        band = submatrix(source, row, 0)
        height = min(rows - row, LANES)
        if not holds_vectors(source, columns):
            copy_in(staging, band, height, columns, factor=1.0)
            band = staging
        for column in range(0, columns, LANES):
            if prefetches:
                prefetch_some(prefetches)
            target = cell(lines, column, row)
            square = submatrix(band, 0, column)
            if height == LANES:  # as a constant, it removes the checks for the last row
                _transpose_square(target, square, LANES, factor)
            else:
                _transpose_square(target, square, height, factor)
